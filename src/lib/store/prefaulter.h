// Makes an arena's first slots resident, on a thread of its own, before the pool hands them out.
// The system zeroes each page that it supplies, which takes nearly as long as decrypting into it.
// No byte changes, so the slots may be used meanwhile. For the pool's thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <thread>
#include <vector>

#include "lib/cache/block.h"
#include "lib/memory/page_arena.h"

namespace kvkeep {

class Prefaulter {
 public:
  // No slot of `arena` is in use yet. `bytes` are for each size class, and within the budget.
  Prefaulter(const PageArena& arena, const std::vector<int64_t>& bytes);

  // The slot is new to the pool. Unused pages go back to the system if it needs their share of the
  // budget.
  void Commit(BlockPlace place);

  // Gives all unused pages back, and ends the thread. This must come before any slot is discarded.
  void Finish();

 private:
  // Places among one class's slots. The thread has `next`, and is stopped for `end` to change.
  struct Run {
    std::byte* used_end;  // The pool has those before it.
    std::byte* next;
    std::byte* end;

    int64_t unused_bytes() const { return end > used_end ? end - used_end : 0; }
  };

  void Start();
  void KeepUnusedWithin(int64_t bytes);

  const PageArena& arena_;
  int64_t spare_bytes_;    // Of the budget, beside the pool's slots.
  std::vector<Run> runs_;  // [size class]
  std::jthread thread_;
};

}  // namespace kvkeep
