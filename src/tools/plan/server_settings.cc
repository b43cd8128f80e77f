// kvkeep's own commands, and the remarks that hold for every server.
#include "tools/plan/server_settings.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <optional>
#include <string_view>

#include "tools/plan/replica.h"

namespace kvkeep::plan {
namespace {

constexpr int64_t kMaxKvkeepSequences = 256;
constexpr int32_t kMinKvkeepContext = 2;

void AddTierFlags(const Replica& replica, int64_t ram_bytes, Script& script) {
  const TierPlacement& tiers = replica.tiers();
  const SizeUnits units = replica.options().units;
  if (ram_bytes > 0) script.Flag("--ram-cache {}", SizeWord(ram_bytes, units));
  if (tiers.disk_bytes > 0) {
    script.Flag("--disk-cache {} --disk-cache-size {}", PathWord(tiers.directory),
                SizeWord(tiers.disk_bytes, units));
  }
}

Script StoreScript(const Replica& replica) {
  const TierPlacement& tiers = replica.tiers();
  Script script;
  if (!tiers.has_store()) {
    script.Remark(
        "Give --disk-cache-size, or --ram-cache and --store-socket, for commands with it.");
  } else if (!tiers.has_daemon()) {
    script.Remark("No daemon is needed: each of these servers opens the folder by itself.");
  } else if (tiers.store_ram_bytes == 0 && tiers.disk_bytes == 0) {
    script.Remark("It must be running. Give --ram-cache or --disk-cache-size for its command.");
  } else {
    const std::filesystem::path socket = tiers.socket;
    if (socket.has_parent_path()) {
      script.Command("mkdir -p {}", PathWord(socket.parent_path().string()));
    }
    script.Command("kvkeep store --socket {}", PathWord(tiers.socket));
    AddTierFlags(replica, tiers.store_ram_bytes, script);
    script.Remark("Leave it running, and start the servers as the same user{}.",
                  socket.is_relative() ? " in the same folder" : "");
  }
  if (tiers.has_store()) {
    if (tiers.hosts > 1) {
      script.Remark("Sizes are for each of {} hosts, of {} cards.", tiers.hosts, kCardsInAHost);
    }
    script.Remark("vLLM and SGLang need kvkeep installed in their own environment.");
  }
  return script;
}

// As in the converter, in python/kvkeep/_jobs/convert/families.
bool ConvertsModelType(std::string_view model_type) {
  constexpr auto kTypes = std::to_array<std::string_view>({"falcon_h1",
                                                           "gemma3",
                                                           "gemma3_text",
                                                           "gpt_oss",
                                                           "granite",
                                                           "granitemoe",
                                                           "granitemoehybrid",
                                                           "jamba",
                                                           "lfm2",
                                                           "lfm2_moe",
                                                           "llama",
                                                           "mamba",
                                                           "mamba2",
                                                           "ministral",
                                                           "ministral3",
                                                           "mistral",
                                                           "mistral3",
                                                           "nemotron_h",
                                                           "phi3",
                                                           "qwen2",
                                                           "qwen3",
                                                           "qwen3_moe",
                                                           "qwen3_next",
                                                           "smollm3"});
  return std::ranges::count(kTypes, model_type) > 0;
}

// It takes a weight type as a suffix of the name.
std::string ModelToServe(const Replica& replica, Script& script) {
  const ModelSpec& model = replica.plan().model;
  const std::string& name = replica.options().model_name;
  if (model.is_gguf) return replica.ChooseWeights({.loads_gguf = true}, script).model;
  // Its experts stay in MXFP4, whatever the suffix.
  if (!name.empty() && model.is_quantised && model.architecture == "gpt_oss") return PathWord(name);
  if (name.empty() || model.is_quantised || !ConvertsModelType(model.architecture)) {
    script.Remark("For GGUF, name this model as a GGUF file: it cannot convert the one planned.");
    return "GGUF";
  }
  const std::optional<WeightType>& type = replica.plan().hardware.weight_type;
  if (!type || type->name == "int8") return PathWord(name);
  if (type->bits < 16) {
    const char* nearest = type->bits == 8 ? "Q8_0" : "Q4_K_M";
    script.Remark("{} is the nearest that it has to {} weights.", nearest, type->name);
    return PathWord(name + ":" + nearest);
  }
  return PathWord(type->name == "bf16" ? name + ":BF16" : fmt::format("{}:F{}", name, type->bits));
}

// kvkeep runs on a CPU, so its pool is what the sequences need, with no copies for cards.
Script ServeScript(const Replica& replica) {
  const Plan& plan = replica.plan();
  const PlanOptions& options = plan.options;
  Script script;
  if (!plan.model.side_caches.empty()) {
    script.Remark("It does not serve models with sparse attention.");
    return script;
  }
  const std::optional<int64_t> sequences = replica.Sequences(
      std::nullopt, std::min<int64_t>(kMaxKvkeepSequences, options.step_tokens), script);
  const Footprint whole = FootprintOf(plan, options.format, 1).value();
  const int64_t pool_bytes = options.hardware.kv_cache_bytes.value_or(
      whole.BytesFor(replica.WantedUsers().value_or(1), replica.usage()));
  script.Command("kvkeep serve {} --kv-cache-memory {} --max-model-len {}",
                 ModelToServe(replica, script), SizeWord(pool_bytes, replica.options().units),
                 std::max(replica.usage().context_tokens, kMinKvkeepContext));
  if (sequences) script.Flag("--max-num-seqs {}", *sequences);
  if (whole.layout().quantised()) script.Flag("--kv-cache-dtype {}", KvFormatName(options.format));
  const PlanOptions defaults;
  if (options.block_tokens != defaults.block_tokens) {
    script.Flag("--block-size {}", options.block_tokens);
  }
  if (options.step_tokens != defaults.step_tokens) {
    script.Flag("--max-num-batched-tokens {}", options.step_tokens);
  }
  if (options.watermark != defaults.watermark) {
    script.Flag("--admission-watermark {}", options.watermark);
  }
  if (replica.tiers().has_daemon()) {
    script.Flag("--store-socket {}", PathWord(replica.tiers().socket));
    const int64_t user_bytes = whole.TierBytes(replica.usage());
    replica.RemarkOnKeptUsers(whole.UsersThatFit(pool_bytes, replica.usage()), user_bytes,
                              user_bytes, script);
  } else {
    AddTierFlags(replica, replica.tiers().engine_ram_bytes, script);
  }
  if (plan.model.is_recurrent()) {
    script.Remark(
        "A hit needs a checkpoint, of {}, and those take what running users leave. Add {} a user "
        "to keep them at full load.",
        replica.Size(plan.checkpoint_bytes),
        replica.Size(
            std::max(whole.PromptCheckpointBytes(replica.usage()), plan.checkpoint_bytes)));
  }
  return script;
}

void RemarkOnCards(const Replica& replica, Script& script) {
  const Plan& plan = replica.plan();
  if (!plan.capacity) script.Remark("Give --gpu to see whether that many cards are enough.");
  if (replica.cards() > kCardsInAHost) {
    script.Remark("A replica of {} cards spans hosts: add its flags for several nodes.",
                  replica.cards());
  }
  if (plan.model.is_recurrent() || !plan.model.side_caches.empty()) {
    script.Remark("It lays out {} in its own way, so its users are an estimate.",
                  plan.model.is_recurrent() ? "recurrent state" : "sparse attention's keys");
  }
  if (plan.options.watermark != PlanOptions().watermark) {
    script.Remark(
        "The watermark is kvkeep's. Before vLLM, `kvkeep gate --admission-watermark {}` "
        "keeps it.",
        plan.options.watermark);
  }
}

void RemarkOnReplica(const Replica& replica, bool is_enlarged, Script& script) {
  const Plan& plan = replica.plan();
  if (is_enlarged) {
    script.Remark("This is the plan for {}, since what was given is too little.",
                  DescribeMemory(plan, replica.options().units));
  }
  if (replica.usage().context_tokens < plan.options.context_tokens) {
    script.Remark("The context is the model's longest, past which it does not start.");
  }
  if (plan.hardware.replicas > 1) {
    script.Remark("Start {} of these, each with a port and any cards of its own.",
                  plan.hardware.replicas);
  }
}

}  // namespace

std::vector<ServerSettings> SettingsFor(const Plan& plan, const ReportOptions& options,
                                        bool is_enlarged) {
  const Replica replica(plan, options, is_enlarged);
  std::vector<ServerSettings> all;
  const auto add = [&](const char* id, const char* title, auto make, bool on_cards) {
    Script script;
    if (plan.falls_short()) {
      script.Remark("These users do not fit: lower --context or --users, or choose a larger card.");
    } else {
      script = make(replica);
    }
    if (script.has_commands()) {
      if (on_cards) RemarkOnCards(replica, script);
      RemarkOnReplica(replica, is_enlarged, script);
    }
    all.push_back({id, title, script.Lines()});
  };
  all.push_back({"store", "The store", StoreScript(replica).Lines()});
  add("kvkeep", "kvkeep, in host memory", ServeScript, false);
  add("vllm", "vLLM", VllmScript, true);
  add("sglang", "SGLang", SglangScript, true);
  add("tensorrt_llm", "TensorRT-LLM", TensorRtScript, true);
  add("nim", "NVIDIA NIM, as variables of its container", NimScript, true);
  if (plan.falls_short()) return all;
  if (const Script container = NimContainerScript(replica); container.has_commands()) {
    all.push_back(
        {"nim_container", "That container, from the image in NIM_IMAGE", container.Lines()});
  }
  return all;
}

}  // namespace kvkeep::plan
