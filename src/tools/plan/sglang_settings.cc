// SGLang 1.0.
#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "lib/plan/restore.h"
#include "tools/plan/replica.h"

namespace kvkeep::plan {
namespace {

// A page is one value in the store, and by default a single token.
constexpr int32_t kSglangStorePageTokens = 64;
constexpr int32_t kSglangStepTokens = 8192;  // On the larger cards.
constexpr double kSglangHostRatio = 1.2;
constexpr int64_t kGigabyte = 1'000'000'000;

KvRules SglangRules(const Replica& replica, std::string_view dtype, Script& script) {
  const PlanOptions& planned = replica.plan().options;
  const ReportOptions& options = replica.options();
  const int32_t own_page = replica.tiers().has_store() ? kSglangStorePageTokens : 1;
  const int32_t page = options.has_block_size ? planned.block_tokens : own_page;
  const KvType type = replica.ChooseKvType(false, script);
  return {.type = type,
          .is_fp32 = type == KvType::kF16 && dtype == "float32",
          .block_tokens = page,
          .in_flight_tokens = options.has_step_tokens
                                  ? static_cast<int32_t>(RoundUpTo(planned.step_tokens, page))
                                  : kSglangStepTokens,
          .frees_sliding = true,
          .frees_chunked = true};
}

// Windows have a pool of their own, whose tokens are a fixed ratio of those of the full layers.
// Returns the bytes of both pools for each token of the second.
double AddWindowRatio(const Replica& replica, const KvRules& rules, const EngineFootprint& card,
                      int64_t users, Script& script) {
  ModelSpec full = replica.plan().model;
  std::erase_if(full.layers, [](const LayerShape& layer) {
    return layer.span.kind != AttentionSpan::Kind::kFull;
  });
  const auto token_bytes = static_cast<double>(card.token_bytes);
  if (!replica.HasWindows() || full.layers.empty()) return token_bytes;
  const EngineFootprint own = CountEngineKv(full, replica.cards(), replica.usage(), rules);
  const auto full_bytes = static_cast<double>(own.token_bytes);
  const double full_tokens = static_cast<double>(own.BytesFor(users)) / full_bytes;
  const double window_tokens =
      static_cast<double>(card.BytesFor(users) - own.BytesFor(users)) / (token_bytes - full_bytes);
  const double ratio = std::clamp(std::ceil(1e4 * window_tokens / full_tokens) / 1e4, 1e-4, 1.0);
  script.Flag("--swa-full-tokens-ratio {}", ratio);
  script.Remark("That ratio is for contexts of this length. Shorter ones need a higher one.");
  return full_bytes + ratio * (token_bytes - full_bytes);
}

// Returns the users that it holds.
std::optional<int64_t> AddSglangMemory(const Replica& replica, const KvRules& rules,
                                       const EngineFootprint& card, Script& script) {
  const std::optional<int64_t> pool = replica.PoolBytes(card);
  std::optional<double> share = replica.ShareOfCard();
  if (!share && replica.plan().hardware.card_bytes > 0) share = kDefaultGpuMemoryUtilization;
  if (share) {
    script.Flag("--mem-fraction-static {}", *share);
    script.Remark("Activations must fit in the rest of a card. If they do not, lower that share.");
  } else if (replica.plan().options.hardware.headroom) {
    script.Remark("--headroom needs --gpu or --gpu-memory to become a share of a card.");
  }
  if (!pool) return std::nullopt;
  const int64_t holds = card.UsersThatFit(*pool);
  const double token_bytes =
      AddWindowRatio(replica, rules, card, std::max<int64_t>(holds, 1), script);
  if (replica.has_exact_pool() && card.token_bytes > 0) {
    script.Flag("--max-total-tokens {}",
                static_cast<int64_t>(static_cast<double>(*pool) / token_bytes));
  }
  return holds;
}

// Pages reach the store through its RAM tier, which backs up all that is on the card and so must be
// the larger. A restore may fill half of it. Sizes are in whole gigabytes for each rank.
void AddHostPool(const Replica& replica, const EngineFootprint& card, Script& script) {
  const std::optional<int64_t> pool = replica.PoolBytes(card);
  const int32_t cards = replica.cards();
  if (replica.tiers().engine_ram_bytes == 0) {
    const double ratio = pool && *pool / 2 < card.user_bytes ? 2 : kSglangHostRatio;
    script.Flag("--hicache-ratio {}", ratio);
    if (pool) {
      script.Remark("Its RAM tier takes {} for each card.",
                    replica.Size(std::llround(ratio * static_cast<double>(*pool))));
    }
    return;
  }
  const int64_t gigabytes =
      std::max<int64_t>(replica.EngineRamBytes(card, cards, script) / cards / kGigabyte, 1);
  script.Flag("--hicache-size {}", gigabytes);
  script.Remark("Its RAM tier takes {} for each card{}.", replica.Size(gigabytes * kGigabyte),
                gigabytes * kGigabyte <= pool ? ", and should be larger than the card's KV" : "");
}

// Every rank has its own copy of a latent in RAM.
void AddHiCache(const Replica& replica, const EngineFootprint& card, std::optional<int64_t> holds,
                Script& script) {
  const TierPlacement& tiers = replica.tiers();
  if (!tiers.has_store() && tiers.engine_ram_bytes == 0) return;
  const int32_t cards = replica.cards();
  script.Flag("--enable-hierarchical-cache");
  AddHostPool(replica, card, script);
  if (tiers.has_store()) {
    Json backend = {{"backend_name", "kvkeep"},
                    {"module_path", "kvkeep.sglang"},
                    {"class_name", "KvkeepStorage"},
                    {"hicache_storage_pass_prefix_keys", true}};
    backend.update(replica.StoreOptions(tiers.socket, tiers.directory));
    script.Flag("--hicache-storage-backend dynamic --hicache-storage-backend-extra-config {}",
                ShellWord(ToText(backend)));
  }
  const int64_t user_bytes = std::min(card.each_bytes, INT64_MAX / cards);
  replica.RemarkOnKeptUsers(holds, user_bytes * cards, user_bytes * StoredShares(replica.plan()),
                            script);
}

void AddSglangTypes(const Replica& replica, const WeightChoice& weights, KvType type,
                    Script& script) {
  if (weights.quantise_to_fp8) script.Flag("--quantization fp8");
  const bool pins =
      type == KvType::kF16 && weights.dtype != "float32" && replica.MayChooseSmallerKv();
  // The one 16-bit KV type that it has a name for.
  if (pins) {
    script.Flag("--dtype bfloat16 --kv-cache-dtype bfloat16");
  } else if (!weights.dtype.empty()) {
    script.Flag("--dtype {}", weights.dtype);
  }
  if (type == KvType::kFp8) script.Flag("--kv-cache-dtype fp8_e4m3");
}

}  // namespace

Script SglangScript(const Replica& replica) {
  Script script;
  const ReportOptions& options = replica.options();
  const WeightChoice weights =
      replica.ChooseWeights({.loads_gguf = options.model_name.ends_with(".gguf"),
                             .casts = true,
                             .quantises_to_fp8 = true},
                            script);
  script.Command("sglang serve --model-path {} --tp-size {} --context-length {}", weights.model,
                 replica.cards(), replica.usage().context_tokens);
  const KvRules rules = SglangRules(replica, weights.dtype, script);
  const EngineFootprint card = replica.Count(rules);
  const std::optional<int64_t> holds = AddSglangMemory(replica, rules, card, script);
  const std::optional<int64_t> sequences = replica.Sequences(holds, kMaxGpuSequences, script);
  if (sequences == 0) {
    script.DropCommands();
    return script;
  }
  if (sequences) script.Flag("--max-running-requests {}", *sequences);
  AddSglangTypes(replica, weights, rules.type, script);
  if (rules.block_tokens > 1) script.Flag("--page-size {}", rules.block_tokens);
  if (options.has_step_tokens) {
    script.Flag("--chunked-prefill-size {}", rules.in_flight_tokens);
    if (rules.in_flight_tokens != replica.plan().options.step_tokens) {
      script.Remark("A step's tokens are rounded up to whole pages.");
    }
  }
  AddHiCache(replica, card, holds, script);
  return script;
}

}  // namespace kvkeep::plan
