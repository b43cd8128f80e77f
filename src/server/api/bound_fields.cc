#include "server/api/bound_fields.h"

#include <nlohmann/json.hpp>

namespace kvkeep {

std::optional<ContextBound> ReadContextBound(const Field& body) {
  const auto window = body["kv_window"].Integer(0, kMaxBoundTokens);
  const auto sinks = body["kv_sinks"].Integer(0, kMaxBoundTokens);
  const auto budget = body["kv_budget"].Integer(0, kMaxBoundTokens);
  if (!window && !budget) {
    if (sinks) body["kv_sinks"].Reject("needs 'kv_window' or 'kv_budget'");
    return std::nullopt;
  }
  const ContextBound bound{
      .window_tokens = static_cast<int32_t>(window.value_or(0)),
      .sink_tokens = static_cast<int32_t>(sinks.value_or(ContextBound().sink_tokens)),
      .budget_tokens = static_cast<int32_t>(budget.value_or(0))};
  const Status valid = CheckContextBound(bound);
  if (valid) return bound;
  body["kv_budget"].Reject("cannot be met: " + valid.error().message);
  return std::nullopt;
}

void AddDroppedTokens(std::span<const ReplyPart> choices, Json& usage) {
  if (!choices.front().outcome->dropped_tokens) return;
  int64_t dropped = 0;
  for (const ReplyPart& choice : choices) dropped += choice.outcome->dropped_tokens.value_or(0);
  usage["dropped_tokens"] = dropped;
}

}  // namespace kvkeep
