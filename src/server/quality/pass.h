// One sequence on an executor, with pages of its own and no engine. It borrows the executor.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kvkeep/executor.h"
#include "lib/memory/buffer.h"

namespace kvkeep::quality {

using LogitRows = std::vector<std::span<const float>>;

// Part of a chunk that runs in one step.
struct Stretch {
  int32_t begin = 0;
  int32_t end = 0;
  bool scored = false;  // Position p is scored on how it predicts the token at p + 1.
};

// Covers a chunk but for its last token, which predicts nothing. Positions in the second half are
// scored, as in llama-perplexity, so that each has a long context.
std::vector<Stretch> SplitChunk(int32_t chunk_tokens, int32_t step_tokens);

class Pass {
 public:
  static int64_t Bytes(const Layout& layout, int32_t max_tokens);

  Pass(Executor& executor, int32_t max_tokens);

  // One step, which replaces whatever was at `first_position` and after. Returns the logits of all
  // of `tokens`, or of none. They last until the executor's next step. With recurrent layers, it
  // must begin at 0, or where the last step began or ended.
  Result<LogitRows> Run(std::span<const Token> tokens, int32_t first_position, bool wants_logits);
  Result<LogitRows> Run(std::span<const Token> chunk, Stretch stretch);

 private:
  std::vector<StatePages> StatesFor(Stretch step);

  Executor* executor_;
  kernels::Buffer buffer_;
  std::vector<std::vector<std::byte*>> pages_;  // [layer group][block]
  // The last step's positions, and the recurrent state at each: [state group].
  Stretch last_step_;
  std::vector<std::byte*> state_at_begin_;
  std::vector<std::byte*> state_at_end_;
};

}  // namespace kvkeep::quality
