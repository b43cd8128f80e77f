#include "lib/manager/bound_rules.h"

#include <algorithm>
#include <utility>

namespace kvkeep {

BoundRules::BoundRules(ModelInfo info, const EngineOptions& options)
    : info_(std::move(info)),
      default_bound_(options.context_bound),
      capacity_bytes_(options.kv_cache_bytes),
      step_tokens_(options.max_num_batched_tokens) {}

Status BoundRules::Check(const std::optional<ContextBound>& bound) const {
  const ContextBound chosen = bound.value_or(default_bound_);
  if (chosen.budget_tokens > 0 && info_.rating_id.empty()) {
    return Fail(ErrorCode::kUnsupported, "a budget needs an executor that rates blocks",
                "context_bound");
  }
  return CheckContextBound(chosen);
}

DropSchedule BoundRules::ScheduleOf(const std::optional<ContextBound>& bound) const {
  return {bound.value_or(default_bound_), info_.layout.block_tokens(), info_.rating_id};
}

int32_t BoundRules::MaxModelLen(const std::optional<ContextBound>& bound) const {
  const DropSchedule schedule = ScheduleOf(bound);
  const int32_t longest = std::max(info_.max_model_len, info_.max_bounded_len);
  if (schedule.drops() &&
      schedule.PeakBytes(info_.layout, longest, step_tokens_) <= capacity_bytes_) {
    return longest;
  }
  return info_.layout.LongestSequence(capacity_bytes_, step_tokens_, info_.max_model_len);
}

}  // namespace kvkeep
