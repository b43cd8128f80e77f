#include "tools/plan/replica.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "tools/report/text.h"

namespace kvkeep::plan {
namespace {

constexpr int64_t kStagingUnitBytes = int64_t{256} << 20;
// Restores that run at once, and what is on its way out, are taken to be this part of the pool.
constexpr int64_t kPoolsToStaging = 8;

TierPlacement PlaceTiers(const Plan& plan, const ReportOptions& options) {
  const int64_t cards = plan.hardware.tensor_parallel_size;
  const int64_t replicas = plan.hardware.replicas;
  const int64_t ram_bytes = plan.options.ram_cache_bytes;
  const int64_t hosts = cards > kCardsInAHost ? replicas * DivideUp(cards, kCardsInAHost)
                                              : DivideUp(replicas, kCardsInAHost / cards);
  TierPlacement tiers{
      .hosts = hosts,
      .socket = options.store_socket,
      .directory = options.disk_directory.empty() ? "kv-cache" : options.disk_directory,
      .disk_bytes = plan.options.disk_cache_bytes / hosts};
  // With a folder, each of SGLang's ranks would keep a copy of a latent.
  const bool shares_latent = cards > 1 && plan.model.stores_latent() && tiers.disk_bytes > 0;
  const bool shares_host = replicas > hosts && (ram_bytes > 0 || tiers.disk_bytes > 0);
  if (!tiers.has_daemon() && (shares_latent || shares_host)) tiers.socket = "kv-store/store.sock";
  if (tiers.has_daemon()) {
    tiers.store_ram_bytes = ram_bytes / hosts;
  } else {
    tiers.engine_ram_bytes = ram_bytes / replicas;
  }
  return tiers;
}

// 0 if that is not known.
int64_t PublishedWeightBytes(const ModelSpec& model) {
  return model.checkpoint_bytes.value_or(model.weights ? model.weights->bytes : 0);
}

// Scales, and the matrices that stay at 16 bits, make a checkpoint up to half as large again.
bool IsPublishedAs(const Plan& plan, const WeightType& type) {
  const auto planned = static_cast<double>(plan.hardware.weight_bytes.value_or(0));
  const auto published = static_cast<double>(PublishedWeightBytes(plan.model));
  return (type.bits < 16 || plan.model.is_gguf) && published > 0.9 * planned &&
         published < 1.5 * planned;
}

std::string_view TorchDtype(const WeightType& type) {
  if (type.bits == 32) return "float32";
  return type.name == "fp16" ? "float16" : "bfloat16";
}

}  // namespace

Replica::Replica(const Plan& plan, const ReportOptions& options, bool is_enlarged)
    : plan_(plan),
      options_(options),
      is_enlarged_(is_enlarged),
      tiers_(PlaceTiers(plan, options)) {}

Usage Replica::usage() const {
  Usage usage = plan_.options.usage();
  if (plan_.model.max_context > 0) {
    usage.context_tokens = std::min(usage.context_tokens, plan_.model.max_context);
  }
  return usage;
}

bool Replica::HasLayers(AttentionSpan::Kind kind) const {
  return std::ranges::any_of(plan_.model.layers, [&](const LayerShape& layer) {
    return layer.span.kind == kind && layer.span.tokens < usage().context_tokens;
  });
}

bool Replica::HasWindows() const {
  return HasLayers(AttentionSpan::Kind::kSliding) || HasLayers(AttentionSpan::Kind::kChunked);
}

WeightChoice Replica::ChooseWeights(WeightAbilities abilities, Script& script) const {
  const ModelSpec& model = plan_.model;
  const std::optional<WeightType>& type = plan_.hardware.weight_type;
  const int64_t published = PublishedWeightBytes(model);
  WeightChoice choice{.model = PathWord(options_.model_name)};
  const auto another = [&](const std::string& kind) {
    script.Remark("For CHECKPOINT, name {}.", kind);
    choice.model = "CHECKPOINT";
  };
  const bool is_plain = !model.is_quantised && !model.is_gguf;
  if (model.is_gguf && !abilities.loads_gguf) {
    another(fmt::format(
        "this model as safetensors{}: it does not load GGUF",
        plan_.hardware.weight_bytes ? ", in at most " + Size(*plan_.hardware.weight_bytes) : ""));
  } else if (!type) {
    const int64_t planned = plan_.hardware.weight_bytes.value_or(published);
    if (published > planned + planned / 10) {
      script.Remark("These weights take {}, not the {} of --weights. Name a smaller checkpoint.",
                    Size(published), Size(planned));
    }
  } else if (is_plain && type->bits >= 16 && (abilities.casts || type->bits == 16)) {
    choice.dtype = TorchDtype(*type);
  } else if (is_plain && type->name == "fp8" && abilities.quantises_to_fp8) {
    choice.quantise_to_fp8 = true;
    script.Remark(
        "It quantises the weights as it loads them, but for the embeddings and the head.");
  } else if (is_plain || !IsPublishedAs(plan_, *type)) {
    another(fmt::format("this model in {}: it cannot convert the one planned", type->name));
  }
  if (options_.model_name.empty() && choice.model != "CHECKPOINT") another("this config's model");
  return choice;
}

KvType Replica::ChooseKvType(bool has_integers, Script& script) const {
  const KvFormat format = plan_.options.format;
  // KvType goes from the widest to the narrowest.
  KvType type = std::min(format.keys, format.values);
  if (!has_integers) type = std::min(type, KvType::kFp8);
  if (const KvFormat chosen{type, type}; chosen != format) {
    script.Remark("It has no {} KV for this model, so this is with {}.", KvFormatName(format),
                  KvFormatName(chosen));
  }
  return type;
}

bool Replica::MayChooseSmallerKv() const {
  return !plan_.model.stated_kv_type.empty() || !plan_.model.side_caches.empty();
}

EngineFootprint Replica::Count(const KvRules& rules) const {
  return CountEngineKv(plan_.model, cards(), usage(), rules);
}

std::optional<int64_t> Replica::PoolBytes(const EngineFootprint& card) const {
  if (has_exact_pool() && is_enlarged_) return card.BytesFor(plan_.options.users);
  return plan_.hardware.pool_bytes;
}

std::optional<double> Replica::ShareOfCard() const {
  const HardwareOptions& given = plan_.options.hardware;
  const Hardware& hardware = plan_.hardware;
  if (!given.headroom || hardware.card_bytes == 0) return given.gpu_memory_utilization;
  const double bytes = static_cast<double>(*hardware.weight_bytes) / cards() +
                       static_cast<double>(*hardware.pool_bytes);
  // Upwards, so that three digits do not cost an exact fit its last user.
  return std::min(std::ceil(1000 * bytes / static_cast<double>(hardware.card_bytes) - 1e-6) / 1000,
                  1.0);
}

std::optional<int64_t> Replica::PlannedUsers() const {
  if (!plan_.capacity) return std::nullopt;
  return plan_.capacity->max_users / plan_.hardware.replicas;
}

// One user is the default, and sets no limit.
std::optional<int64_t> Replica::WantedUsers() const {
  if (plan_.options.users == 1) return PlannedUsers();
  return DivideUp(plan_.options.users, plan_.hardware.replicas);
}

std::optional<int64_t> Replica::Sequences(std::optional<int64_t> holds, int64_t limit,
                                          Script& script) const {
  if (holds == 0) {
    script.Remark("As it lays out KV, not one user fits: lower --context, or add memory.");
    return 0;
  }
  if (holds && holds < PlannedUsers()) {
    script.Remark("As it lays out KV, it holds {}, not the plan's {}.",
                  report::FormatCount(*holds, "user"), report::FormatCount(*PlannedUsers()));
  }
  if (!WantedUsers()) return std::nullopt;
  const int64_t sequences = std::min(*WantedUsers(), holds.value_or(INT64_MAX));
  if (sequences > limit) {
    script.Remark("It runs {} at once, not {}. The rest wait.", report::FormatCount(limit, "user"),
                  report::FormatCount(sequences));
  }
  return std::min(sequences, limit);
}

int64_t Replica::EngineRamBytes(const EngineFootprint& card, int32_t shares, Script& script) const {
  // One context comes in while another goes out.
  const int64_t least = 2 * std::min(card.user_bytes, INT64_MAX / 8 / shares) * shares;
  if (tiers_.engine_ram_bytes > 0) {
    if (tiers_.engine_ram_bytes < least) {
      script.Remark(
          "Hits pass through its RAM, and long ones may be cut short with under {} of it.",
          Size(least));
    }
    return tiers_.engine_ram_bytes;
  }
  const int64_t pools = plan_.hardware.pool_bytes.value_or(0) * shares;
  return RoundUpTo(std::max(least, pools / kPoolsToStaging), kStagingUnitBytes);
}

void Replica::RemarkOnKeptUsers(std::optional<int64_t> holds, int64_t ram_user_bytes,
                                int64_t store_user_bytes, Script& script) const {
  int64_t planned = 0;
  for (const Alternative& tier : plan_.alternatives) {
    if (tier.tier_bytes > 0 && !tier.is_example) planned = std::max(planned, *tier.kept_users);
  }
  const int64_t replicas = plan_.hardware.replicas;
  int64_t kept = replicas * std::max(holds.value_or(0), tiers_.engine_ram_bytes / ram_user_bytes);
  if (store_user_bytes > 0) {
    kept = std::max(kept, tiers_.hosts * std::max(tiers_.store_ram_bytes, tiers_.disk_bytes) /
                              store_user_bytes);
  }
  if (kept < planned - planned / 50) {
    script.Remark("Its tiers hold copies of what it runs, and keep {}, not the plan's {}.",
                  report::FormatCount(kept, "user"), report::FormatCount(planned));
  }
}

Json Replica::StoreOptions(const std::string& socket, const std::string& directory) const {
  if (tiers_.has_daemon()) return {{"socket", socket}};
  return {{"disk_cache", directory},
          {"disk_cache_size", SizeWord(tiers_.disk_bytes, options_.units)}};
}

}  // namespace kvkeep::plan
