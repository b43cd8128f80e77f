#include "kvkeep/context_bound.h"

#include <fmt/format.h>

namespace kvkeep {

Status CheckContextBound(const ContextBound& bound) {
  for (const int32_t tokens : {bound.window_tokens, bound.sink_tokens, bound.budget_tokens}) {
    if (tokens < 0 || tokens > kMaxBoundTokens) {
      return Fail(ErrorCode::kInvalidArgument,
                  fmt::format("a window, sinks or a budget must be from 0 to {} tokens, not {}",
                              kMaxBoundTokens, tokens),
                  "context_bound");
    }
  }
  if (bound.budget_tokens > 0 && bound.budget_tokens <= bound.sink_tokens + bound.window_tokens) {
    return Fail(
        ErrorCode::kInvalidArgument,
        fmt::format("a budget of {} tokens must be more than the {} of its sinks and window",
                    bound.budget_tokens, bound.sink_tokens + bound.window_tokens),
        "context_bound");
  }
  return {};
}

}  // namespace kvkeep
