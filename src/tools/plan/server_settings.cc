// The flags and variables that put a plan into effect, on kvkeep and on other servers.
#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <optional>

#include "lib/plan/plan.h"
#include "tools/plan/plan_report.h"
#include "tools/report/text.h"

namespace kvkeep::plan {
namespace {

constexpr int64_t kMaxKvkeepSeqs = 256;
constexpr int64_t kMaxGpuSeqs = 1024;
constexpr KvFormat kFp8Format{KvType::kFp8, KvType::kFp8};

// Users paste these lines, so a name must become neither a flag nor a command.
std::string ShellWord(std::string_view text) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view("/._-:+").find(static_cast<char>(letter)) != std::string_view::npos;
  };
  std::string word = (text.starts_with('-') ? "./" : "") + report::Printable(text);
  if (std::ranges::all_of(word, is_plain)) return word;
  std::string quoted = "'";
  for (const char letter : word) quoted += letter == '\'' ? R"('\'')" : std::string(1, letter);
  return quoted + "'";
}

// Exact, in the largest unit that divides it.
std::string SizeFlag(int64_t bytes, SizeUnits units) {
  const bool is_binary = units == SizeUnits::kBinary;
  const int64_t step = is_binary ? 1024 : 1000;
  std::string unit;
  for (const char prefix : {'K', 'M', 'G', 'T'}) {
    if (bytes == 0 || bytes % step != 0) break;
    bytes /= step;
    unit = fmt::format("{}{}B", prefix, is_binary ? "i" : "");
  }
  return fmt::format("{}{}", bytes, unit);
}

// How many sequences one replica should run at once: those wanted, as far as they fit.
std::optional<int64_t> SequencesAt(const Plan& plan, KvFormat format) {
  const Hardware& hardware = plan.hardware;
  const PlanOptions& options = plan.options;
  std::optional<int64_t> wanted;
  if (options.users > 1) wanted = (options.users + hardware.replicas - 1) / hardware.replicas;
  if (!hardware.pool_bytes) return wanted;
  return std::min(wanted.value_or(INT64_MAX),
                  FootprintOf(plan, format, hardware.tensor_parallel_size)
                      ->UsersThatFit(*hardware.pool_bytes, options.usage()));
}

constexpr const char* kNothingFits = "# Not one user fits: lower --context, or add memory.";

// kvkeep runs on a CPU, so its pool is what the sequences need, with no copies for cards.
std::vector<std::string> KvkeepLines(const Plan& plan, const std::string& model, SizeUnits units) {
  if (plan.model.recurrent_layers > 0) return {"# It does not serve models with recurrent layers."};
  if (!plan.model.side_caches.empty()) return {"# It does not serve models with sparse attention."};
  const PlanOptions& options = plan.options;
  const std::optional<int64_t> sequences = SequencesAt(plan, options.format);
  if (sequences == 0) return {kNothingFits};
  const int64_t pool_bytes = options.hardware.kv_cache_bytes.value_or(
      FootprintOf(plan, options.format, 1)->BytesFor(sequences.value_or(1), options.usage()));
  std::string line = fmt::format("kvkeep serve {} --kv-cache-memory {} --max-model-len {}", model,
                                 SizeFlag(pool_bytes, units), options.context_tokens);
  if (sequences) line += fmt::format(" --max-num-seqs {}", std::min(*sequences, kMaxKvkeepSeqs));
  if (options.format.quantised()) line += " --kv-cache-dtype " + KvFormatName(options.format);
  const PlanOptions defaults;
  if (options.block_tokens != defaults.block_tokens) {
    line += fmt::format(" --block-size {}", options.block_tokens);
  }
  if (options.step_tokens != defaults.step_tokens) {
    line += fmt::format(" --max-num-batched-tokens {}", options.step_tokens);
  }
  if (options.watermark != defaults.watermark) {
    line += fmt::format(" --admission-watermark {}", options.watermark);
  }
  if (options.ram_cache_bytes > 0) {
    line += " --ram-cache " + SizeFlag(options.ram_cache_bytes / plan.hardware.replicas, units);
  }
  if (options.disk_cache_bytes > 0) {
    line += " --disk-cache kv-cache --disk-cache-size " +
            SizeFlag(options.disk_cache_bytes / plan.hardware.replicas, units);
  }
  return {line};
}

// What the servers for GPUs have in common. FP8 is the one smaller KV type that they all have.
struct GpuServer {
  int32_t cards = 1;
  int32_t context_tokens = 0;
  std::optional<int64_t> sequences;
  bool is_fp8 = false;
  int64_t ram_bytes = 0;
  std::optional<double> share_of_card;  // For weights and KV.
  std::optional<double> share_of_rest;  // For KV, of what the weights leave.
  std::vector<std::string> remarks;
};

GpuServer GpuServerOf(const Plan& plan) {
  const PlanOptions& options = plan.options;
  const Hardware& hardware = plan.hardware;
  const bool is_fp8 = options.format.quantised();
  GpuServer server{.cards = hardware.tensor_parallel_size,
                   .context_tokens = options.context_tokens,
                   .sequences = SequencesAt(plan, is_fp8 ? kFp8Format : KvFormat()),
                   .is_fp8 = is_fp8,
                   .ram_bytes = options.ram_cache_bytes / hardware.replicas};
  if (server.sequences) server.sequences = std::min(*server.sequences, kMaxGpuSeqs);
  if (hardware.card_bytes > 0 && hardware.pool_bytes > 0) {
    const auto card = static_cast<double>(hardware.card_bytes);
    const auto pool = static_cast<double>(*hardware.pool_bytes);
    const double weights = static_cast<double>(*hardware.weight_bytes) / server.cards;
    server.share_of_card = (weights + pool) / card;
    server.share_of_rest = pool / (card - weights);
  }
  if (is_fp8 && options.format != kFp8Format) {
    server.remarks.push_back(
        fmt::format("# With fp8 KV in place of kvkeep's {}.", KvFormatName(options.format)));
  }
  return server;
}

// Those that NIM has no variable for.
std::string VllmMemoryFlags(const GpuServer& server) {
  std::string flags = "--enable-prefix-caching";
  if (server.share_of_card) {
    flags += fmt::format(" --gpu-memory-utilization {:.3g}", *server.share_of_card);
  }
  if (server.sequences) flags += fmt::format(" --max-num-seqs {}", *server.sequences);
  if (server.is_fp8) flags += " --kv-cache-dtype fp8";
  if (server.ram_bytes > 0) {
    // Some versions have no default backend.
    flags += fmt::format(" --kv-offloading-size {:.6g} --kv-offloading-backend native",
                         server.ram_bytes / 0x1p30);
  }
  return flags;
}

std::vector<std::string> VllmLines(const GpuServer& server, const std::string& model) {
  return {fmt::format("vllm serve {} --tensor-parallel-size {} --max-model-len {} {}", model,
                      server.cards, server.context_tokens, VllmMemoryFlags(server))};
}

// Its KV settings go in a file. Its fraction is of what the weights leave, not of the card.
std::vector<std::string> TensorRtLines(const GpuServer& server, const std::string& model) {
  std::string cache = "enable_block_reuse: true";
  if (server.share_of_rest) {
    cache += fmt::format(", free_gpu_memory_fraction: {:.3f}",
                         std::clamp(*server.share_of_rest, 0.001, 0.999));
  }
  if (server.is_fp8) cache += ", dtype: fp8";
  if (server.ram_bytes > 0) {
    cache += fmt::format(", host_cache_size: {}", server.ram_bytes / server.cards);
  }
  return {
      fmt::format("echo 'kv_cache_config: {{{}}}' > kv-cache.yml", cache),
      fmt::format("trtllm-serve {} --tp_size {} --max_seq_len {}{} --extra_llm_api_options "
                  "kv-cache.yml",
                  model, server.cards, server.context_tokens,
                  server.sequences ? fmt::format(" --max_batch_size {}", *server.sequences) : "")};
}

std::vector<std::string> NimLines(const GpuServer& server, const std::string& /*model*/) {
  return {
      fmt::format("NIM_TENSOR_PARALLEL_SIZE={}", server.cards),
      fmt::format("NIM_MAX_MODEL_LEN={}", server.context_tokens),
      // What is there already may be what turns on a model's tool calls.
      fmt::format(R"(NIM_PASSTHROUGH_ARGS="${{NIM_PASSTHROUGH_ARGS:+$NIM_PASSTHROUGH_ARGS }}{}")",
                  VllmMemoryFlags(server)),
      "# `docker run -e` replaces the image's own value, so start from that.",
      "# NIM 1.x has NIM_ENABLE_KV_CACHE_REUSE=1 and NIM_KVCACHE_PERCENT in place of those flags."};
}

}  // namespace

std::vector<ServerSettings> SettingsFor(const Plan& plan, std::string_view model_name,
                                        SizeUnits units) {
  const std::string model = ShellWord(model_name);
  const GpuServer server = GpuServerOf(plan);
  const auto lines = [&](auto make) {
    if (server.sequences == 0) return std::vector<std::string>{kNothingFits};
    std::vector<std::string> all = make(server, model);
    all.insert(all.end(), server.remarks.begin(), server.remarks.end());
    return all;
  };
  return {{"kvkeep", "kvkeep, in host memory", KvkeepLines(plan, model, units)},
          {"vllm", "vLLM", lines(VllmLines)},
          {"tensorrt_llm", "TensorRT-LLM", lines(TensorRtLines)},
          {"nim", "NVIDIA NIM, as variables of its container", lines(NimLines)}};
}

}  // namespace kvkeep::plan
