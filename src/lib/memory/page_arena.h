// The memory behind blocks: for each size class, an array of page-aligned slots.
//
// Every class has address space for the whole budget, and a slot becomes resident when it is first
// written. The caller keeps the resident slots within the budget, by discarding those of one class
// before it uses more of another.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "kvkeep/result.h"

namespace kvkeep {

class PageArena {
 public:
  // Each of `slot_bytes` is a multiple of kBlockAlignmentBytes.
  static Result<PageArena> Create(const std::vector<int64_t>& slot_bytes, int64_t budget_bytes);

  std::span<std::byte> Slot(int32_t size_class, int32_t slot) const;
  // All of a class's slots, in order. It is as long as the budget.
  std::span<std::byte> Slots(int32_t size_class) const;

  // Returns the slot's memory to the system. A slot of zeros stays one.
  void Discard(int32_t size_class, int32_t slot) const;

 private:
  struct Unmap {
    size_t bytes;
    void operator()(std::byte* data) const;
  };

  struct Region {
    std::unique_ptr<std::byte, Unmap> data;
    size_t slot_bytes = 0;
  };

  PageArena() = default;

  std::vector<Region> regions_;  // [size class]
};

}  // namespace kvkeep
