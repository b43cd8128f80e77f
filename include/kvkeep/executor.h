// What the engine needs from a model: run one step's tokens over pages that the engine owns.
// Implement this to put kvkeep's cache and scheduler under a model of your own. The engine borrows
// an executor, and calls it from one thread at a time. Views that it is given last for that call.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/layout.h"
#include "kvkeep/result.h"
#include "kvkeep/token.h"

namespace kvkeep {

// Entry i is the block of positions [i, i + 1) * block_tokens. A null entry is a hole: no query of
// the step may see those positions, which under a ContextBound can lie inside a layer's span. Bytes
// of positions that are not yet written are arbitrary.
using PageTable = std::span<std::byte* const>;

// One sequence's blocks of one state group, for one step. The executor writes the whole of each
// layer's state, and the same bits however the tokens are cut into steps.
struct StatePages {
  // The state before the step's first token. Null at position 0, where a model starts afresh. Other
  // sequences of the step may read it too, unless it is `after`.
  const std::byte* before = nullptr;
  // For the state after the step's last token. It is `before`, or else holds arbitrary bytes.
  std::byte* after = nullptr;
};

// One sequence's share of a step. The executor stores keys and values for `tokens` at positions
// from `first_position` on, and attends over those and all earlier ones.
struct StepSequence {
  std::span<const Token> tokens;
  int32_t first_position = 0;
  std::span<const PageTable> page_tables;  // [layer group]
  bool wants_logits = false;               // For the last of `tokens`.
  // With `wants_logits`: for how many of the last tokens. At most ModelInfo::max_logit_rows.
  int32_t logit_rows = 1;
  std::span<const StatePages> states;  // [state group]
};

// Constant while an engine has the executor, apart from AdoptKvConstants.
struct ModelInfo {
  Layout layout;
  int32_t vocab_size = 0;
  int32_t max_model_len = 0;
  int32_t max_step_tokens = 0;
  int32_t max_step_sequences = 0;
  // Blocks are reused only where both of these are equal.
  std::string identity;     // Covers the weights' content and every setting that changes KV.
  std::string numerics_id;  // Covers the arithmetic: kernel version, instruction set, libraries.
  // Names the rule of Executor::RateBlocks. Empty if there is none, and then budgets are refused.
  std::string rating_id;
  // How long a sequence under a ContextBound may be, where that is more than `max_model_len`.
  int32_t max_bounded_len = 0;
  // What quantised layers are calibrated with, if anything. Opaque to the engine, which makes it
  // part of every block's key and stores it beside the blocks.
  std::string kv_constants;
  int32_t max_logit_rows = 1;  // The most that Execute honours as a sequence's `logit_rows`.
};

class Executor {
 public:
  virtual ~Executor() = default;

  virtual const ModelInfo& info() const = 0;

  // Returns `vocab_size` logits for each token that wants them, in order. They stay valid until
  // the next call. After a failure, whatever the step was to write counts as not written. A NaN
  // among a sequence's logits fails that sequence, as SequenceStatus does.
  virtual Result<std::vector<std::span<const float>>> Execute(
      std::span<const StepSequence> step) = 0;

  // For a budget: how much each block of one sequence is worth keeping, the more the higher. There
  // is a table for each layer group, and every page is full. Returns a rating for each entry of a
  // table, which must follow from the pages' contents alone. Logits stay valid.
  virtual std::vector<float> RateBlocks(std::span<const PageTable> /*page_tables*/) { return {}; }

  // Before the first step: a store's blocks were made with these, not with `info().kv_constants`.
  // If it succeeds, `info()` has them from then on; if not, those blocks are misses.
  virtual Status AdoptKvConstants(std::string_view /*constants*/) {
    return Fail(ErrorCode::kUnsupported, "they were made with other KV constants");
  }

  // After an Execute that succeeded, and until the next: an error if the sequence at this place in
  // the step went wrong by itself, as when its keys overflowed. Its request then fails, and what
  // the step wrote for it counts as not written. The step's other requests go on.
  virtual Status SequenceStatus(size_t /*index*/) const { return {}; }

  // Calls `body` once for each task in [0, tasks), on any of the executor's threads, and returns
  // when all calls have. The engine checks logits and chooses tokens this way between steps, so
  // logits stay valid. A task may allocate and take locks.
  virtual void ParallelFor(int32_t tasks, const std::function<void(int32_t)>& body) {
    for (int32_t task = 0; task < tasks; ++task) body(task);
  }
};

}  // namespace kvkeep
