#include "lib/memory/page_arena.h"

#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "lib/base/check.h"

namespace kvkeep {

void PageArena::Unmap::operator()(std::byte* data) const { munmap(data, bytes); }

Result<PageArena> PageArena::Create(const std::vector<int64_t>& slot_bytes, int64_t budget_bytes) {
  PageArena arena;
  const auto bytes = static_cast<size_t>(budget_bytes);
  for (const int64_t size : slot_bytes) {
    void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) {
      return Fail(ErrorCode::kUnavailable,
                  fmt::format("cannot reserve {} bytes of memory for the KV cache: {}", bytes,
                              std::generic_category().message(errno)));
    }
    arena.regions_.push_back(
        {{static_cast<std::byte*>(data), Unmap{bytes}}, static_cast<size_t>(size)});
    // Attention reads a little of many blocks, which huge pages make much cheaper.
    madvise(data, bytes, MADV_HUGEPAGE);
    // KV is derived from prompts, so it stays out of core dumps.
    madvise(data, bytes, MADV_DONTDUMP);
  }
  return arena;
}

std::span<std::byte> PageArena::Slot(int32_t size_class, int32_t slot) const {
  const Region& region = regions_[size_class];
  const size_t offset = slot * region.slot_bytes;
  KVKEEP_CHECK(offset + region.slot_bytes <= region.data.get_deleter().bytes);
  return {region.data.get() + offset, region.slot_bytes};
}

std::span<std::byte> PageArena::Slots(int32_t size_class) const {
  const auto& data = regions_[size_class].data;
  return {data.get(), data.get_deleter().bytes};
}

void PageArena::Discard(int32_t size_class, int32_t slot) const {
  // The system would make the slot resident again, to gather its neighbours into a huge page.
  const auto& region = regions_[size_class].data;
  madvise(region.get(), region.get_deleter().bytes, MADV_NOHUGEPAGE);
  const std::span<std::byte> memory = Slot(size_class, slot);
  const auto page_bytes = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  // Where pages are larger than a block's alignment, those shared with a neighbour must stay.
  void* start = memory.data();
  size_t bytes = memory.size();
  if (std::align(page_bytes, page_bytes, start, bytes) != nullptr) {
    madvise(start, bytes - bytes % page_bytes, MADV_DONTNEED);
  }
}

}  // namespace kvkeep
