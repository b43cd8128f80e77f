// A sequence with blocks of its own, for the steps that an executor runs while it is made.
#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "kvkeep/executor.h"
#include "lib/memory/buffer.h"

namespace kvkeep {

class ScratchSequence {
 public:
  ScratchSequence(const Layout& layout, std::vector<Token> tokens)
      : tokens_(std::move(tokens)),
        blocks_(layout.PeakBytes(size(), size())),
        pages_(layout.groups().size()) {
    std::byte* next = blocks_.bytes().data();
    for (int32_t group = 0; group < std::ssize(pages_); ++group) {
      for (int32_t index = 0; index < layout.BlocksFor(size()); ++index) {
        pages_[group].push_back(std::exchange(next, next + layout.BlockBytes(group, index)));
      }
      tables_.emplace_back(pages_[group]);
    }
    state_ = {next, static_cast<size_t>(layout.StateBytes())};
    for (const int64_t bytes : layout.state_groups()) {
      first_states_.push_back({.after = next});
      later_states_.push_back({.before = next, .after = next});
      next += bytes;
    }
  }

  int32_t size() const { return static_cast<int32_t>(tokens_.size()); }

  // After the last chunk that ran.
  std::span<const std::byte> state() const { return state_; }

  // The last chunk wants logits. With recurrent state, a chunk begins at 0 or where the last ended.
  StepSequence Chunk(int32_t begin, int32_t end) const {
    return {.tokens = std::span(tokens_).subspan(begin, end - begin),
            .first_position = begin,
            .page_tables = tables_,
            .wants_logits = end == size(),
            .states = begin == 0 ? first_states_ : later_states_};
  }

 private:
  std::vector<Token> tokens_;
  kernels::Buffer blocks_;
  std::vector<std::vector<std::byte*>> pages_;  // [layer group]
  std::vector<PageTable> tables_;
  std::span<const std::byte> state_;
  std::vector<StatePages> first_states_;  // [state group]
  std::vector<StatePages> later_states_;
};

}  // namespace kvkeep
