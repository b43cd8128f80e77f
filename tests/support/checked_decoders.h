// Decoders that take a path of their own, and check every logit on it against a cold run.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "kvkeep/request.h"
#include "support/fake_executor.h"

namespace kvkeep {

struct CheckedReply {
  std::vector<std::vector<Token>> paths;  // The prompt and what followed it; one for each branch.
  ContextBound bound;                     // The request's own.
  int32_t deferrals = 0;                  // How often its decoder asks for more time for a token.
  // If set, it repeats what came so many tokens before, as drafts do, but for one token in about
  // `lapse_odds`.
  int32_t period = 0;
  int32_t lapse_odds = 8;
  int32_t stop_at_step = 0;  // 0 is never.
  int32_t steps = 0;
  int32_t wrong_logits = 0;
  bool admitted = false;
  std::optional<Outcome> outcome;
};

using CheckedReplies = std::vector<std::shared_ptr<CheckedReply>>;

// These give the request its decoders, which borrow `model`. The first of `count` replies is the
// greedy one, and the others differ from it and from each other.
CheckedReplies AddCheckedDecoders(Request& request, const FakeExecutor& model, int32_t count);

// The beams wander at random, or with a seed of 0 never branch after their first step.
CheckedReplies AddCheckedBeams(Request& request, const FakeExecutor& model, int32_t width,
                               uint32_t seed);

}  // namespace kvkeep
