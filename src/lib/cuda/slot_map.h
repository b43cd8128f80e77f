// Where each slot lies in one buffer that blocks of several sizes share. It deals only in offsets.
//
// The host's arena gives each size its own addresses and lets the system move pages between them.
// A GPU's pages are too large for that. So here each size is one run without gaps, and a run that
// needs room pushes its neighbour along, by moving a block from its near end to its far end. Any
// mix of blocks within the budget then fits. With one size, and nothing removed, nothing moves.
#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "lib/memory/device_memory.h"

namespace kvkeep::cuda {

class SlotMap {
 public:
  using Slot = DeviceMemory::Slot;

  // The two ranges never overlap.
  struct Move {
    int64_t from = 0;
    int64_t to = 0;
    int64_t bytes = 0;
  };

  SlotMap(const std::vector<int64_t>& slot_bytes, int64_t budget_bytes);

  // The budget and, if there are several sizes, one block of each.
  int64_t buffer_bytes() const { return buffer_bytes_; }
  int64_t bytes(Slot slot) const { return runs_[slot.size_class].slot_bytes; }
  int64_t offset(Slot slot) const;

  // Both return the moves that the caller must make, in order.
  std::vector<Move> Add(Slot slot);
  std::vector<Move> Remove(Slot slot);

 private:
  enum class Side { kBelow = -1, kAbove = 1 };

  struct Run {
    int64_t slot_bytes = 0;
    int64_t begin = 0;
    std::deque<int32_t> slots;     // By address.
    std::vector<int64_t> offsets;  // [slot]

    int64_t end() const { return begin + slot_bytes * std::ssize(slots); }
    void Push(Side side, int32_t slot);
    int32_t Pop(Side side);
  };

  int64_t Gap(int32_t run, Side side) const;
  // Widens a gap until one more of the run's slots fits, if the runs on that side can give way.
  bool MakeRoom(int32_t run, Side side, std::vector<Move>& moves);

  std::vector<Run> runs_;  // [size class], which is also their order in the buffer.
  int64_t buffer_bytes_;
};

}  // namespace kvkeep::cuda
