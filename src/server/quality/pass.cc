#include "server/quality/pass.h"

#include <algorithm>

#include "lib/base/check.h"

namespace kvkeep::quality {

std::vector<Stretch> SplitChunk(int32_t chunk_tokens, int32_t step_tokens) {
  const int32_t half = chunk_tokens / 2;
  std::vector<Stretch> stretches;
  for (int32_t begin = 0; begin < chunk_tokens - 1; begin = stretches.back().end) {
    const bool scored = begin >= half;
    stretches.push_back(
        {begin, std::min(begin + step_tokens, scored ? chunk_tokens - 1 : half), scored});
  }
  return stretches;
}

int64_t Pass::Bytes(const Layout& layout, int32_t max_tokens) {
  return layout.PeakBytes(max_tokens, /*step_tokens=*/max_tokens) + layout.StateBytes();
}

Pass::Pass(Executor& executor, int32_t max_tokens)
    : executor_(&executor), buffer_(Bytes(executor.info().layout, max_tokens)) {
  const Layout& layout = executor.info().layout;
  std::byte* next = buffer_.bytes().data();
  pages_.resize(layout.groups().size());
  for (int32_t group = 0; group < std::ssize(pages_); ++group) {
    for (int32_t block = 0; block < layout.BlocksFor(max_tokens); ++block) {
      pages_[group].push_back(next);
      next += layout.BlockBytes(group, block);
    }
  }
  for (const int64_t bytes : layout.state_groups()) {
    state_at_begin_.push_back(next);
    state_at_end_.push_back(next + bytes);
    next += 2 * bytes;
  }
}

std::vector<StatePages> Pass::StatesFor(Stretch step) {
  if (state_at_begin_.empty()) return {};
  KVKEEP_CHECK(step.begin == 0 || step.begin == last_step_.begin || step.begin == last_step_.end);
  if (step.begin == last_step_.end) state_at_begin_.swap(state_at_end_);
  last_step_ = step;
  std::vector<StatePages> states(state_at_begin_.size());
  for (size_t group = 0; group < states.size(); ++group) {
    states[group] = {step.begin == 0 ? nullptr : state_at_begin_[group], state_at_end_[group]};
  }
  return states;
}

Result<LogitRows> Pass::Run(std::span<const Token> tokens, int32_t first_position,
                            bool wants_logits) {
  const std::vector<PageTable> tables(pages_.begin(), pages_.end());
  const auto count = static_cast<int32_t>(tokens.size());
  const std::vector<StatePages> states = StatesFor({first_position, first_position + count});
  const StepSequence sequence{.tokens = tokens,
                              .first_position = first_position,
                              .page_tables = tables,
                              .wants_logits = wants_logits,
                              .logit_rows = count,
                              .states = states};
  Result<LogitRows> rows = executor_->Execute({&sequence, 1});
  if (const Status sound = rows ? executor_->SequenceStatus(0) : Status(); !sound) {
    return Fail(sound.error().code, "cannot measure KV loss: " + sound.error().message);
  }
  return rows;
}

Result<LogitRows> Pass::Run(std::span<const Token> chunk, Stretch stretch) {
  return Run(chunk.subspan(stretch.begin, stretch.end - stretch.begin), stretch.begin,
             stretch.scored);
}

}  // namespace kvkeep::quality
