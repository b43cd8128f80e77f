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
  }

  int32_t size() const { return static_cast<int32_t>(tokens_.size()); }

  // The last chunk wants logits.
  StepSequence Chunk(int32_t begin, int32_t end) const {
    return {.tokens = std::span(tokens_).subspan(begin, end - begin),
            .first_position = begin,
            .page_tables = tables_,
            .wants_logits = end == size()};
  }

 private:
  std::vector<Token> tokens_;
  kernels::Buffer blocks_;
  std::vector<std::vector<std::byte*>> pages_;  // [layer group]
  std::vector<PageTable> tables_;
};

}  // namespace kvkeep
