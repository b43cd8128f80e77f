// TensorRT-LLM's `trtllm-serve`, whose KV settings go in a file.
#include <algorithm>

#include "tools/plan/replica.h"

namespace kvkeep::plan {
namespace {

constexpr int32_t kTensorRtBlockTokens = 32;

// Its fraction is of what the weights leave, not of the card.
std::optional<double> FreeMemoryFraction(const Replica& replica, Script& script) {
  const Hardware& hardware = replica.plan().hardware;
  const HardwareOptions& given = replica.plan().options.hardware;
  if (hardware.card_bytes > 0) {
    const double weights = static_cast<double>(*hardware.weight_bytes) / replica.cards();
    return static_cast<double>(*hardware.pool_bytes) /
           (static_cast<double>(hardware.card_bytes) - weights);
  }
  if (given.headroom) return 1 - *given.headroom;
  if (given.gpu_memory_utilization) {
    script.Remark("--gpu-memory-utilization needs --gpu or --gpu-memory to become its fraction.");
  }
  return std::nullopt;
}

std::string CacheConfig(const Replica& replica, const KvRules& rules, const EngineFootprint& card,
                        Script& script) {
  std::string config = "enable_block_reuse: true";
  if (const std::optional<double> fraction = FreeMemoryFraction(replica, script)) {
    config +=
        fmt::format(", free_gpu_memory_fraction: {:.3f}", std::clamp(*fraction, 0.001, 0.999));
  }
  if (replica.has_exact_pool() && card.token_bytes > 0) {
    config += fmt::format(", max_tokens: {}", *replica.PoolBytes(card) / card.token_bytes);
  }
  if (rules.type == KvType::kFp8) {
    config += ", dtype: fp8";
  } else if (replica.MayChooseSmallerKv()) {
    script.Remark("It may keep KV in a smaller type of the model's, and then holds more users.");
  }
  if (replica.options().has_block_size) {
    config += fmt::format(", tokens_per_block: {}", rules.block_tokens);
  }
  const Plan& plan = replica.plan();
  if (plan.options.ram_cache_bytes > 0) {
    config +=
        fmt::format(", host_cache_size: {}", plan.options.ram_cache_bytes / plan.hardware.cards());
  }
  return config;
}

}  // namespace

Script TensorRtScript(const Replica& replica) {
  Script script;
  const PlanOptions& planned = replica.plan().options;
  const ReportOptions& options = replica.options();
  const WeightChoice weights = replica.ChooseWeights({}, script);
  const KvRules rules{
      .type = replica.ChooseKvType(false, script),
      .block_tokens = options.has_block_size ? planned.block_tokens : kTensorRtBlockTokens};
  if (replica.HasWindows()) {
    script.Remark("Without a max_attention_window, windows are counted as whole contexts.");
  }
  const EngineFootprint card = replica.Count(rules);
  const std::optional<int64_t> pool = replica.PoolBytes(card);
  const std::optional<int64_t> sequences = replica.Sequences(
      pool ? std::optional(card.UsersThatFit(*pool)) : std::nullopt,
      std::min<int64_t>(kMaxGpuSequences,
                        options.has_step_tokens ? planned.step_tokens : kMaxGpuSequences),
      script);
  if (sequences == 0) return script;
  script.Command("echo 'kv_cache_config: {{{}}}' > kv-cache.yml",
                 CacheConfig(replica, rules, card, script));
  // Without chunks it refuses a prompt that is longer than a step.
  script.Command("trtllm-serve {} --tp_size {} --max_seq_len {} --enable_chunked_prefill",
                 weights.model, replica.cards(), replica.usage().context_tokens);
  if (sequences) script.Flag("--max_batch_size {}", *sequences);
  if (options.has_step_tokens) script.Flag("--max_num_tokens {}", planned.step_tokens);
  script.Flag("--extra_llm_api_options kv-cache.yml");
  if (replica.tiers().has_store()) {
    script.Remark("The store has no plug-in for it, so it has no disk cache and shares no RAM.");
  }
  return script;
}

}  // namespace kvkeep::plan
