#include "lib/plan/alternatives.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace kvkeep::plan {
namespace {

// Where the options give no tier, one of this many times the memory for KV shows its use.
constexpr int64_t kExampleRamPools = 2;
constexpr int64_t kExampleDiskPools = 10;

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
  const Usage usage{options.context_tokens, options.shared_prefix_tokens};
  const Alternative base = Running(plan, "", "", options.format, usage);
  if (base.running_users == 0) return;
  const int64_t pools_bytes =
      std::min(hardware.pool_bytes.value_or(0) * hardware.tensor_parallel_size * hardware.replicas,
               INT64_MAX / 1024);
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
    return base.running_users.value_or(0) + bytes / base.bytes_per_user;
  };
  add("ram_cache", "RAM cache", options.ram_cache_bytes, kExampleRamPools, with_ram);
  add("disk_cache", "Disk cache", options.disk_cache_bytes, kExampleDiskPools, [&](int64_t bytes) {
    return std::max(with_ram(options.ram_cache_bytes),
                    FootprintOf(plan, options.format, 1)->UsersThatFit(bytes, usage));
  });
}

}  // namespace

Result<Footprint> FootprintOf(const Plan& plan, KvFormat format, int32_t cards) {
  return Footprint::Create(plan.model, {.format = format,
                                        .block_tokens = plan.options.block_tokens,
                                        .step_tokens = plan.options.step_tokens,
                                        .cards = cards});
}

std::vector<KvFormat> FormatsToCompare(const Plan& plan) {
  using enum KvType;
  std::vector<KvFormat> formats = {{kF16, kF16}, {kFp8, kFp8}, {kInt8, kInt8}, {kInt4, kInt4}};
  if (std::ranges::count(formats, plan.options.format) == 0) formats.push_back(plan.options.format);
  std::erase_if(formats, [&](KvFormat format) { return !FootprintOf(plan, format, 1); });
  return formats;
}

std::vector<Alternative> ListAlternatives(const Plan& plan) {
  const PlanOptions& options = plan.options;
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

}  // namespace kvkeep::plan
