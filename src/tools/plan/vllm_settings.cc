// vLLM 0.36, and NIM 2, which is vLLM in a container.
#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "lib/plan/restore.h"
#include "tools/plan/replica.h"

namespace kvkeep::plan {
namespace {

constexpr int32_t kVllmBlockTokens = 64;
constexpr int32_t kVllmStepTokens = 8192;  // On the larger cards.
constexpr int32_t kVllmStepsInFlight = 2;
constexpr int64_t kNimSharedMemoryBytes = int64_t{16} << 30;  // For all but the RAM tier.

// Where the plug-in finds the store.
struct StorePaths {
  std::string socket;
  std::string directory;
};

StorePaths PathsInContainer(const TierPlacement& tiers) {
  return {"/kvkeep/run/" + std::filesystem::path(tiers.socket).filename().string(),
          "/kvkeep/cache"};
}

// The flags that vLLM and NIM have in common, as an addition to a script's last command.
class VllmFlags {
 public:
  VllmFlags(const Replica& replica, Script& script)
      : replica_(replica), plan_(replica.plan()), script_(script) {}

  // False if not one user fits.
  bool Add(std::string_view dtype, const StorePaths& paths) {
    const KvRules rules = Rules(dtype);
    card_ = replica_.Count(rules);
    script_.Flag("--enable-prefix-caching");
    AddMemory(rules);
    const std::optional<int64_t> sequences = replica_.Sequences(
        holds_, std::min<int64_t>(kMaxGpuSequences, rules.in_flight_tokens / kVllmStepsInFlight),
        script_);
    if (sequences == 0) return false;
    if (sequences) script_.Flag("--max-num-seqs {}", *sequences);
    AddTypes(rules.type, dtype);
    if (replica_.options().has_block_size) script_.Flag("--block-size {}", rules.block_tokens);
    if (replica_.options().has_step_tokens) AddStepTokens(sequences.has_value());
    AddTiers(paths);
    return true;
  }

  int64_t ram_bytes() const { return ram_bytes_; }
  bool has_store() const { return has_store_; }

 private:
  KvRules Rules(std::string_view dtype) {
    const ReportOptions& options = replica_.options();
    const ModelSpec& model = plan_.model;
    // Only its Triton kernels take integers, and they take no latent.
    const KvType type =
        replica_.ChooseKvType(!model.stores_latent() && model.side_caches.empty(), script_);
    if (replica_.HasLayers(AttentionSpan::Kind::kChunked)) {
      script_.Remark("By default it keeps the whole context in layers with chunked attention.");
    }
    return {
        .type = type,
        .scale_bytes = type > KvType::kFp8 ? 4 : 0,
        .is_fp32 = type == KvType::kF16 && dtype == "float32",
        .block_tokens = options.has_block_size ? plan_.options.block_tokens : kVllmBlockTokens,
        .in_flight_tokens = kVllmStepsInFlight *
                            (options.has_step_tokens ? plan_.options.step_tokens : kVllmStepTokens),
        .frees_sliding = true,
        .pads_layers = true};
  }

  void AddMemory(const KvRules& rules) {
    // It holds one block back, and does not start unless a whole context fits in the rest.
    EngineFootprint needed = card_;
    needed.once_bytes += rules.block_tokens * card_.token_bytes;
    std::optional<int64_t> pool = replica_.PoolBytes(needed);
    if (replica_.has_exact_pool()) {
      const int64_t least = needed.BytesFor(1);
      if (pool < least) {
        script_.Remark("It does not start with less than {} bytes for KV at this context.", least);
        pool = least;
      }
      script_.Flag("--kv-cache-memory-bytes {}", *pool);
    } else if (const std::optional<double> share = replica_.ShareOfCard()) {
      script_.Flag("--gpu-memory-utilization {}", *share);
      script_.Remark("Activations come out of that share too. Its log has the KV cache's size.");
    } else if (plan_.options.hardware.headroom) {
      script_.Remark("--headroom needs --gpu or --gpu-memory to become a share of a card.");
    } else if (pool) {
      script_.Remark("It measures the memory that is left for KV. Its log has the size.");
    }
    if (pool) holds_ = card_.UsersThatFit(*pool);
  }

  void AddTypes(KvType type, std::string_view dtype) {
    const std::string& family = plan_.model.architecture;
    if (dtype == "float16" &&
        (family.starts_with("gemma2") || family.starts_with("gemma3") || family == "glm4")) {
      script_.Remark("It refuses float16 for this family. bfloat16 is of the same size.");
      dtype = "bfloat16";
    }
    // A 16-bit KV type that is named must be the model's own.
    const bool pins = type == KvType::kF16 && dtype != "float32" && replica_.MayChooseSmallerKv();
    if (pins && dtype.empty()) dtype = plan_.model.is_float16 ? "float16" : "bfloat16";
    if (!dtype.empty()) script_.Flag("--dtype {}", dtype);
    if (pins) script_.Flag("--kv-cache-dtype {}", dtype);
    if (type != KvType::kF16) {
      script_.Flag("--kv-cache-dtype {}{}", KvFormatName({type, type}),
                   type == KvType::kFp8 ? "" : "_per_token_head");
    }
  }

  // It refuses fewer tokens in a step than sequences, and its default for those may be more.
  void AddStepTokens(bool has_sequences) {
    const int32_t tokens = plan_.options.step_tokens;
    script_.Flag("--max-num-batched-tokens {}", tokens);
    if (!has_sequences && tokens < kMaxGpuSequences) script_.Flag("--max-num-seqs {}", tokens);
  }

  void AddTiers(const StorePaths& paths) {
    const TierPlacement& tiers = replica_.tiers();
    const int32_t shares = StoredShares(plan_);
    has_store_ = tiers.has_store() && replica_.cards() <= kCardsInAHost;
    if (tiers.has_store() && !has_store_) {
      script_.Remark("It takes no store for a replica that spans hosts, so this is without one.");
    }
    if (!has_store_ && tiers.engine_ram_bytes == 0) return;
    ram_bytes_ = replica_.EngineRamBytes(card_, shares, script_);
    if (has_store_) {
      // With the default of 0, it may kill its engine before the tier has written its last chunks.
      script_.Flag("--shutdown-timeout 10");
      script_.Flag("--kv-transfer-config {}", ShellWord(ToText(TransferConfig(paths))));
    } else {
      script_.Flag("--kv-offloading-size {} --kv-offloading-backend native",
                   static_cast<double>(ram_bytes_) / 0x1p30);
    }
    const int64_t user_bytes = std::min(card_.each_bytes, INT64_MAX / shares) * shares;
    replica_.RemarkOnKeptUsers(holds_, user_bytes, has_store_ ? user_bytes : 0, script_);
  }

  Json TransferConfig(const StorePaths& paths) const {
    Json tier = {{"type", "KvkeepTier"}, {"module_path", "kvkeep.vllm"}};
    tier.update(replica_.StoreOptions(paths.socket, paths.directory));
    return {{"kv_connector", "OffloadingConnector"},
            {"kv_role", "kv_both"},
            {"kv_connector_extra_config",
             {{"spec_name", "TieringOffloadingSpec"},
              {"cpu_bytes_to_use", ram_bytes_},
              {"secondary_tiers", Json::array({tier})}}}};
  }

  const Replica& replica_;
  const Plan& plan_;
  Script& script_;
  EngineFootprint card_;
  std::optional<int64_t> holds_;
  int64_t ram_bytes_ = 0;
  bool has_store_ = false;
};

// Docker takes a host's path only if it is absolute.
void Mount(const std::string& path, std::string_view inside, Script& script) {
  script.Flag("-v {}{}:{}", path.starts_with('/') ? "" : R"("$PWD"/)", ShellWord(path), inside);
}

}  // namespace

Script VllmScript(const Replica& replica) {
  Script script;
  const WeightChoice weights =
      replica.ChooseWeights({.casts = true, .quantises_to_fp8 = true}, script);
  script.Command("vllm serve {} --tensor-parallel-size {} --max-model-len {}", weights.model,
                 replica.cards(), replica.usage().context_tokens);
  if (weights.quantise_to_fp8) script.Flag("--quantization fp8_per_tensor");
  VllmFlags flags(replica, script);
  if (!flags.Add(weights.dtype, {replica.tiers().socket, replica.tiers().directory})) {
    script.DropCommands();
  }
  if (flags.ram_bytes() > 0) {
    script.Remark("Its RAM tier takes {} of /dev/shm.", replica.Size(flags.ram_bytes()));
  }
  return script;
}

Script NimScript(const Replica& replica) {
  Script script;
  script.Command("NIM_TENSOR_PARALLEL_SIZE={}", replica.cards());
  script.Command("NIM_MAX_MODEL_LEN={}", replica.usage().context_tokens);
  script.Command("");
  if (!VllmFlags(replica, script).Add("", PathsInContainer(replica.tiers()))) {
    script.DropCommands();
    return script;
  }
  // What is there already may be what turns on a model's tool calls.
  script.Command(R"(NIM_PASSTHROUGH_ARGS="${{NIM_PASSTHROUGH_ARGS:+$NIM_PASSTHROUGH_ARGS }}"{})",
                 ShellWord(script.TakeLastCommand().substr(1)));
  const Hardware& hardware = replica.plan().hardware;
  if (hardware.weight_bytes) {
    script.Remark("NIM picks its own weights. Set NIM_MODEL_PROFILE to a profile {}of about {}.",
                  hardware.weight_type ? fmt::format("in {}, ", hardware.weight_type->name) : "",
                  replica.Size(*hardware.weight_bytes));
  }
  script.Remark("`docker run -e` replaces the image's own value, so start from that.");
  script.Remark(
      "NIM 1.x has NIM_ENABLE_KV_CACHE_REUSE=1 and NIM_KVCACHE_PERCENT in place of those flags.");
  return script;
}

Script NimContainerScript(const Replica& replica) {
  const TierPlacement& tiers = replica.tiers();
  Script unused;
  unused.Command("");
  VllmFlags flags(replica, unused);
  Script script;
  if (!flags.Add("", PathsInContainer(tiers))) return script;
  const bool has_folder = flags.has_store() && !tiers.has_daemon();
  if (flags.has_store()) script.Command("pip install --target kvkeep-site kvkeep-*.whl");
  // Docker would make these for root.
  script.Command(R"(mkdir -p "$HOME/.cache/nim")");
  if (has_folder) script.Flag("{} kvkeep-state", PathWord(tiers.directory));
  script.Command(R"sh(docker run --gpus {} --shm-size {}g -u "$(id -u)" -p 127.0.0.1:8000:8000)sh",
                 std::min(replica.cards(), kCardsInAHost),
                 DivideUp(flags.ram_bytes(), 1 << 30) + (kNimSharedMemoryBytes >> 30));
  script.Flag(R"(-v "$HOME/.cache/nim":/opt/nim/.cache -e NGC_API_KEY -e NIM_MODEL_PROFILE)");
  for (const char* name :
       {"NIM_TENSOR_PARALLEL_SIZE", "NIM_MAX_MODEL_LEN", "NIM_PASSTHROUGH_ARGS"}) {
    script.Flag(R"(-e {0}="${0}")", name);
  }
  if (flags.has_store()) {
    Mount("kvkeep-site", "/kvkeep/site:ro", script);
    script.Flag("-e PYTHONPATH=/kvkeep/site");
    script.Remark(
        "The plug-in needs an image with vLLM 0.36, and refuses any that it cannot serve.");
  }
  if (has_folder) {
    Mount(tiers.directory, PathsInContainer(tiers).directory, script);
    Mount("kvkeep-state", "/kvkeep/state", script);
    script.Flag("-e XDG_STATE_HOME=/kvkeep/state");
    script.Remark("kvkeep-state keeps the cache's key, without which every restart would miss.");
  } else if (flags.has_store()) {
    // The folder, since a daemon that restarts makes its socket anew.
    Mount(std::filesystem::path(tiers.socket).parent_path().string(), "/kvkeep/run", script);
  }
  script.Flag(R"("${{NIM_IMAGE:?}}")");
  return script;
}

}  // namespace kvkeep::plan
