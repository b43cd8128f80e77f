#include "lib/store/pages.h"

#include <algorithm>
#include <vector>

namespace kvkeep {
namespace {

DeviceMemory::Slot SlotOf(BlockPlace place) { return {place.size_class, place.slot}; }

}  // namespace

std::span<std::byte> Pages::At(BlockPlace place) const {
  return device_ ? device_->At(SlotOf(place)) : arena_->Slot(place.size_class, place.slot);
}

bool Pages::Read(BlockPlace place,
                 const std::function<void(std::span<const std::byte>)>& reader) const {
  return ReadEach({&place, 1}, [&](std::span<const std::byte> page) {
    reader(page);
    return true;
  });
}

bool Pages::ReadEach(std::span<const BlockPlace> places, const Reader& reader) const {
  if (device_) {
    std::vector<DeviceMemory::Slot> slots(places.size());
    std::ranges::transform(places, slots.begin(), SlotOf);
    return device_->Read(slots, reader);
  }
  for (const BlockPlace place : places) {
    if (!reader(At(place))) break;
  }
  return true;
}

bool Pages::Write(BlockPlace place, const Writer& writer) const {
  return device_ ? device_->Write(SlotOf(place), writer) : writer(At(place));
}

void Pages::Prefault(const std::vector<int64_t>& bytes) {
  if (arena_) prefaulter_.emplace(*arena_, bytes);
}

// The pool hands out the block that it freed last, and discards none of the class that it wants.
BlockLease Pages::AllocateUncleared(BlockPool& pool, int32_t size_class) {
  wanted_class_ = size_class;
  BlockLease lease = pool.Allocate(size_class);
  wanted_class_.reset();
  const std::optional<BlockPlace> uncleared = std::exchange(uncleared_, std::nullopt);
  if (uncleared && uncleared != pool.place(lease.id())) Clear(*uncleared);
  return lease;
}

void Pages::Flush() const {
  if (device_) device_->Flush();
}

void Pages::Wipe() const {
  if (device_) device_->Wipe();
}

void Pages::Copy(BlockPlace from, BlockPlace to) {
  if (device_) return device_->Copy(SlotOf(from), SlotOf(to));
  std::ranges::copy(At(from), At(to).begin());
}

void Pages::Clear(BlockPlace place) {
  if (device_) return device_->Clear(SlotOf(place));
  const std::optional<BlockPlace> due =
      place.size_class == wanted_class_ ? std::exchange(uncleared_, place) : place;
  if (due) std::ranges::fill(At(*due), std::byte{0});
}

void Pages::Commit(BlockPlace place) {
  if (device_) device_->Commit(SlotOf(place));
  if (prefaulter_) prefaulter_->Commit(place);
}

void Pages::Discard(BlockPlace place) {
  if (device_) return device_->Discard(SlotOf(place));
  if (prefaulter_) prefaulter_->Finish();
  prefaulter_.reset();
  arena_->Discard(place.size_class, place.slot);
}

}  // namespace kvkeep
