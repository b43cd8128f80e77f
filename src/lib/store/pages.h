// Joins the pool's block ids to their memory: the host's arena, or a device's. For the pool's
// thread, apart from Write.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "lib/cache/block_memory.h"
#include "lib/cache/block_pool.h"
#include "lib/memory/device_memory.h"
#include "lib/memory/page_arena.h"
#include "lib/store/prefaulter.h"

namespace kvkeep {

class Pages final : public BlockMemory {
 public:
  using Reader = DeviceMemory::Reader;
  using Writer = DeviceMemory::Writer;

  explicit Pages(PageArena arena) : arena_(std::move(arena)) {}
  explicit Pages(DeviceMemory& device) : device_(&device) {}

  // For kernels. The host cannot touch a device's pages.
  std::span<std::byte> At(BlockPlace place) const;

  // For tiers: a page's bytes, in the host's memory, for the length of a call. They return false on
  // a fault of the device, and Write also if `writer` does.
  bool Read(BlockPlace place, const std::function<void(std::span<const std::byte>)>& reader) const;
  bool ReadEach(std::span<const BlockPlace> places, const Reader& reader) const;
  bool Write(BlockPlace place, const Writer& writer) const;

  // Before any block is allocated: has the host's first pages made resident in the background, for
  // loads that are expected. `bytes` are for each size class, and within the budget together.
  void Prefault(const std::vector<int64_t>& bytes);

  // Allocates from `pool`, whose memory this is. A block that is evicted to make room may come
  // back with its bytes, since zeroing it first would hold up both the load and every step.
  // The caller overwrites it whole or lets it go, and clears it if an erasure comes first.
  BlockLease AllocateUncleared(BlockPool& pool, int32_t size_class);

  // A device may put off copies and clears. Flush starts them. After Wipe, nothing is left of a
  // cleared block.
  void Flush() const;
  void Wipe() const;

  void Copy(BlockPlace from, BlockPlace to) override;
  void Clear(BlockPlace place) override;
  void Commit(BlockPlace place) override;
  void Discard(BlockPlace place) override;

 private:
  std::optional<PageArena> arena_;
  std::optional<Prefaulter> prefaulter_;  // Until the classes first contend for the budget.
  DeviceMemory* device_ = nullptr;
  // During AllocateUncleared: the class that it wants, and the last block freed in that class.
  std::optional<int32_t> wanted_class_;
  std::optional<BlockPlace> uncleared_;
};

}  // namespace kvkeep
