#include "lib/plan/plan.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

#include "lib/base/strings.h"
#include "lib/plan/footprint.h"

namespace kvkeep::plan {
namespace {

constexpr int32_t kContextIfUnstated = 4096;
constexpr int64_t kMinBytesPerSecond = 1'000'000;

Status CheckPlanOptions(const PlanOptions& options) {
  for (const auto& [name, value, min, max] :
       {std::tuple<const char*, int64_t, int64_t, int64_t>{"context_tokens", options.context_tokens,
                                                           1, kMaxContextTokens},
        {"users", options.users, 1, kMaxUsers},
        {"step_tokens", options.step_tokens, 1, kMaxContextTokens},
        {"shared_prefix_tokens", options.shared_prefix_tokens, 0, kMaxContextTokens},
        {"ram_cache_bytes", options.ram_cache_bytes, 0, INT64_MAX},
        {"disk_cache_bytes", options.disk_cache_bytes, 0, INT64_MAX}}) {
    if (value < min || value > max) {
      return Fail(ErrorCode::kInvalidArgument,
                  fmt::format("{} must be from {} to {}, not {}", name, min, max, value), name);
    }
  }
  for (const auto& [flag, rate] : {std::pair{"--ram-bandwidth", options.rates.ram},
                                   {"--cipher-bandwidth", options.rates.cipher},
                                   {"--disk-bandwidth", options.rates.disk}}) {
    if (rate < kMinBytesPerSecond) {
      return Fail(ErrorCode::kInvalidArgument,
                  fmt::format("{} is a size for each second, such as 3GB, and at least 1MB", flag),
                  "rates");
    }
  }
  if (!(options.watermark > 0 && options.watermark <= 1)) {
    return Fail(ErrorCode::kInvalidArgument, "watermark must be above 0, and at most 1",
                "watermark");
  }
  if (options.shared_prefix_tokens > options.context_tokens) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("--shared-prefix is part of each user's context, and so cannot be {} "
                            "tokens of {}",
                            options.shared_prefix_tokens, options.context_tokens),
                "shared_prefix_tokens");
  }
  return {};
}

Capacity CapacityOf(const Plan& plan, const Footprint& card) {
  const PlanOptions& options = plan.options;
  const int64_t pool_bytes = *plan.hardware.pool_bytes;
  const int64_t replicas = plan.hardware.replicas;
  const int64_t watermark_bytes = std::llround(options.watermark * static_cast<double>(pool_bytes));
  return {.max_users = replicas * card.UsersThatFit(pool_bytes, options.usage()),
          .users_at_watermark = replicas * card.UsersThatFit(watermark_bytes, options.usage()),
          .longest_context = card.LongestContext(
              pool_bytes, (options.users + replicas - 1) / replicas, options.shared_prefix_tokens)};
}

// A replica spans several machines only if it cannot fit in one.
CardsNeeded FewestCards(const Plan& plan, std::string_view gpu, int64_t card_bytes) {
  const HardwareOptions& options = plan.options.hardware;
  CardsNeeded best{.gpu = std::string(gpu), .card_bytes = card_bytes};
  for (int32_t cards = 1; cards <= PartsToSplit(plan.model); ++cards) {
    if (cards > kCardsInAHost && best.cards() > 0) break;
    const bool is_allowed =
        options.tensor_parallel_size == 0 || options.tensor_parallel_size == cards;
    if (!is_allowed || !CanSplit(plan.model, cards)) continue;
    const int64_t users =
        FootprintOf(plan, plan.options.format, cards)
            ->UsersThatFit(PoolBytes(options, card_bytes, *plan.hardware.weight_bytes, cards),
                           plan.options.usage());
    if (users == 0) continue;
    const int64_t replicas = (plan.options.users + users - 1) / users;
    if (best.cards() == 0 || cards * replicas < best.cards()) {
      best.tensor_parallel_size = cards;
      best.replicas = replicas;
    }
  }
  return best;
}

std::vector<CardsNeeded> ListCardsNeeded(const Plan& plan) {
  const Hardware& hardware = plan.hardware;
  if (hardware.card_bytes > 0) {
    return {FewestCards(plan, hardware.gpu ? hardware.gpu->name : "", hardware.card_bytes)};
  }
  std::vector<CardsNeeded> all;
  if (hardware.pool_bytes || !hardware.weight_bytes) return all;
  for (const Gpu& gpu : Gpus()) all.push_back(FewestCards(plan, gpu.name, gpu.memory_bytes()));
  return all;
}

void AddQuantisationNotes(Plan& plan) {
  const ModelSpec& model = plan.model;
  const HardwareOptions& given = plan.options.hardware;
  if (given.has_weight_dtype() && plan.hardware.weight_bytes) {
    plan.notes.emplace_back(
        "--weight-dtype counts every parameter at that size. A quantised checkpoint is larger, by "
        "its scales and by what it keeps at 16 bits.");
  } else if (!given.weight_bytes) {
    plan.notes.insert(plan.notes.end(), model.weight_notes.begin(), model.weight_notes.end());
  }
  if (!model.stated_kv_type.empty() && !plan.options.format.quantised()) {
    plan.notes.push_back(fmt::format(
        "The checkpoint is calibrated for {} KV, which other servers may then use unasked. This "
        "plan is for 16 bits; --kv-cache-dtype plans a smaller type.",
        model.stated_kv_type));
  }
  if (std::ranges::any_of(model.side_caches, &SideCache::is_index)) {
    plan.notes.emplace_back(
        "Index keys are counted in the type of the KV. A server that keeps them in FP8, as vLLM "
        "does for DeepSeek and GLM, needs less than with 16 bits.");
  }
}

void AddNotesOnCopies(Plan& plan) {
  const ModelSpec& model = plan.model;
  const int32_t cards = plan.hardware.tensor_parallel_size;
  if (cards == 1) return;
  if (model.stores_latent()) {
    plan.notes.emplace_back("Every card holds a copy of the latent.");
  } else if (std::ranges::any_of(model.layers,
                                 [&](const LayerShape& layer) { return layer.kv_heads < cards; })) {
    plan.notes.emplace_back("There are more cards than KV heads, so cards hold copies.");
  }
  if (!model.side_caches.empty()) {
    plan.notes.emplace_back("Every card holds a copy of the index keys.");
  }
}

void AddNotes(Plan& plan, bool context_was_given) {
  const ModelSpec& model = plan.model;
  plan.notes = model.notes;
  AddQuantisationNotes(plan);
  if (model.max_context == 0 && !context_was_given) {
    plan.notes.emplace_back("The model states no longest context; choose one with --context.");
  }
  if (model.max_context > 0 && plan.options.context_tokens > model.max_context) {
    plan.notes.push_back(fmt::format("The context is longer than the model's own {} tokens.",
                                     fmt::group_digits(model.max_context)));
  }
  if (plan.hardware.pool_bytes == 0) {
    plan.notes.emplace_back("The weights leave no memory for KV.");
  }
  AddNotesOnCopies(plan);
  if (!plan.options.format.quantised()) return;
  if (!model.layers.empty()) {
    plan.notes.emplace_back(
        "Quantised sizes are kvkeep's, with a scale for each head's vector and a first block at 16 "
        "bits.");
  }
  if (model.is_recurrent()) {
    plan.notes.emplace_back("Only attention layers are quantised: recurrent state stays in FP32.");
  }
}

// Where the options give no tier, one of this many times the memory for KV shows its use.
constexpr int64_t kExampleRamPools = 2;
constexpr int64_t kExampleDiskPools = 10;

// The users that run with this format and usage, and no tier.
Alternative Running(const Plan& plan, std::string id, std::string label, KvFormat format,
                    Usage usage) {
  const Footprint whole = FootprintOf(plan, format, 1).value();
  Alternative alternative{.id = std::move(id),
                          .label = std::move(label),
                          .bytes_per_user = whole.BytesFor(1, usage) - whole.BytesFor(0, usage)};
  if (const Hardware& hardware = plan.hardware; hardware.pool_bytes) {
    alternative.running_users = alternative.kept_users =
        hardware.replicas * FootprintOf(plan, format, hardware.tensor_parallel_size)
                                ->UsersThatFit(*hardware.pool_bytes, usage);
  }
  return alternative;
}

// A block is in the pool or in RAM, never both. The disk has a copy of what is in either.
void AddTiers(const Plan& plan, std::vector<Alternative>& all) {
  const PlanOptions& options = plan.options;
  const Hardware& hardware = plan.hardware;
  const Usage usage = options.usage();
  Alternative base = Running(plan, "", "", options.format, usage);
  if (base.running_users == 0) return;
  const Footprint whole = FootprintOf(plan, options.format, 1).value();
  base.bytes_per_user = whole.TierBytes(usage);
  const int64_t pools_bytes =
      std::min(hardware.pool_bytes.value_or(0) * hardware.cards(), INT64_MAX / 1024);
  const auto add = [&](const char* id, const char* label, int64_t given_bytes, int64_t pools,
                       const auto& users_kept_in) {
    Alternative tier = base;
    tier.id = id;
    tier.label = label;
    tier.is_example = given_bytes == 0;
    tier.tier_bytes = tier.is_example ? pools * pools_bytes : given_bytes;
    tier.kept_users = users_kept_in(tier.tier_bytes);
    if (tier.tier_bytes > 0) all.push_back(std::move(tier));
  };
  const auto with_ram = [&](int64_t bytes) {
    const int64_t running = base.running_users.value_or(0);
    // The pool has no room for the checkpoints of the users that fill it.
    if (const int64_t each = whole.PromptCheckpointBytes(usage); each > 0) {
      bytes -= std::min(running, bytes / each) * each;
    }
    return running + bytes / base.bytes_per_user;
  };
  add("ram_cache", "RAM cache", options.ram_cache_bytes, kExampleRamPools, with_ram);
  add("disk_cache", "Disk cache", options.disk_cache_bytes, kExampleDiskPools, [&](int64_t bytes) {
    return std::max(with_ram(options.ram_cache_bytes),
                    (bytes - whole.BytesFor(0, usage)) / base.bytes_per_user);
  });
}

// What paging, each KV type, a shared prefix and the tiers would add. `plan` has its hardware.
std::vector<Alternative> ListAlternatives(const Plan& plan) {
  const PlanOptions& options = plan.options;
  // Without paging, each user reserves the longest context that it could reach.
  const int32_t reserved = std::max(plan.model.max_context, options.context_tokens);
  std::vector<Alternative> all = {Running(
      plan, "unpaged", fmt::format("No paging, f16: {} tokens each", fmt::group_digits(reserved)),
      KvFormat(), {reserved})};
  for (const KvFormat format : FormatsToCompare(plan)) {
    const std::string name = KvFormatName(format);
    all.push_back(Running(plan, name, "Paged, " + name, format, {options.context_tokens}));
  }

  const bool is_example = options.shared_prefix_tokens == 0;
  const int32_t shared = is_example ? options.context_tokens / 2 : options.shared_prefix_tokens;
  all.push_back(Running(plan, "shared_prefix",
                        fmt::format("Shared prefix of {} tokens", fmt::group_digits(shared)),
                        options.format, {options.context_tokens, shared}));
  all.back().is_example = is_example;
  AddTiers(plan, all);
  return all;
}

}  // namespace

std::optional<KvFormat> ParsePlannedFormat(std::string_view text) {
  const auto parse = [](std::string_view part) {
    std::string name = ToLower(Trim(part));
    if (name == "bf16" || name == "bfloat16") name = "f16";
    if (name == "int8_per_token_head" || name == "int4_per_token_head") name.erase(name.find('_'));
    return name;
  };
  const size_t slash = text.find('/');
  return ParseKvFormat(slash == std::string_view::npos
                           ? parse(text)
                           : parse(text.substr(0, slash)) + "/" + parse(text.substr(slash + 1)));
}

Result<Plan> MakePlan(const ModelSpec& model, const PlanOptions& options) {
  Plan plan{.model = model, .options = options};
  int32_t& context = plan.options.context_tokens;
  if (context == 0) context = model.max_context > 0 ? model.max_context : kContextIfUnstated;
  const Result<Hardware> hardware =
      CheckSpec(model).and_then([&] { return CheckPlanOptions(plan.options); }).and_then([&] {
        return ResolveHardware(model, options.hardware);
      });
  if (!hardware) return Fail(hardware.error());
  plan.hardware = *hardware;
  const Result<Footprint> whole = FootprintOf(plan, options.format, 1);
  if (!whole) return Fail(whole.error());
  const Footprint card = FootprintOf(plan, options.format, hardware->tensor_parallel_size).value();

  plan.bytes_per_token = whole->BytesPerToken();
  plan.bytes_per_token_past_window = whole->BytesPerTokenPastWindows();
  plan.bytes_per_user = whole->ContentBytes(context);
  plan.state_bytes_per_user = whole->ContentBytes(0);
  plan.checkpoint_bytes = model.is_recurrent() ? whole->layout().StateBytes() : 0;
  plan.bytes_per_token_per_gpu = card.BytesPerToken();
  plan.allocated_bytes_per_user = whole->HeldBytes(context);
  plan.total_bytes = whole->BytesFor(options.users, plan.options.usage());
  if (plan.total_bytes == INT64_MAX) {
    return Fail(ErrorCode::kInvalidArgument,
                "--users times --context needs more bytes than can be counted", "users");
  }
  if (hardware->pool_bytes) plan.capacity = CapacityOf(plan, card);
  plan.cards_needed = ListCardsNeeded(plan);
  plan.alternatives = ListAlternatives(plan);
  AddNotes(plan, options.context_tokens > 0);
  return plan;
}

Result<Footprint> FootprintOf(const Plan& plan, KvFormat format, int32_t cards) {
  return Footprint::Create(plan.model, {.format = format,
                                        .block_tokens = plan.options.block_tokens,
                                        .step_tokens = plan.options.step_tokens,
                                        .cards = cards});
}

std::vector<KvFormat> FormatsToCompare(const Plan& plan) {
  using enum KvType;
  std::vector<KvFormat> formats = {{kF16, kF16}, {kFp8, kFp8}, {kInt8, kInt8}, {kInt4, kInt4}};
  if (plan.model.layers.empty()) return {plan.options.format};  // No type changes a state.
  if (std::ranges::count(formats, plan.options.format) == 0) formats.push_back(plan.options.format);
  std::erase_if(formats, [&](KvFormat format) { return !FootprintOf(plan, format, 1); });
  return formats;
}

}  // namespace kvkeep::plan
