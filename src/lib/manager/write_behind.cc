#include "lib/manager/write_behind.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace kvkeep {
namespace {

// Blocks are read several at a time, so that a device copies the next while this one is staged.
constexpr size_t kReadAheadBlocks = 32;

}  // namespace

WriteBehind::WriteBehind(TierWriter& writer, const BlockPool& pool, const Pages& pages,
                         int64_t bytes_per_second)
    : writer_(writer),
      pool_(pool),
      pages_(pages),
      bytes_per_second_(static_cast<double>(bytes_per_second)),
      allowance_bytes_(bytes_per_second_) {}

void WriteBehind::Add(BlockId id, std::shared_ptr<const Owner> owner) {
  if (!entries_.contains(id)) entries_[id] = queue_.insert(queue_.end(), {id, std::move(owner)});
}

void WriteBehind::Remove(BlockId id, bool evicted) {
  const auto entry = entries_.extract(id);
  if (!entry) return;
  const auto write = [&](std::span<const std::byte> page) { Write(*entry.mapped(), page); };
  if (evicted && !(HasRoomFor(*entry.mapped()) && pages_.Read(pool_.place(id), write)))
    ++lost_blocks_;
  queue_.erase(entry.mapped());
}

bool WriteBehind::Pump(Instant now) {
  const Seconds passed = now - std::exchange(pumped_at_, now);
  allowance_bytes_ =
      std::min(allowance_bytes_ + passed.count() * bytes_per_second_, bytes_per_second_);
  bool wrote = false;
  while (WriteSome()) wrote = true;
  return wrote;
}

bool WriteBehind::HasRoomFor(const Entry& entry) const {
  return (bytes_per_second_ <= 0 || allowance_bytes_ > 0) &&
         writer_.CanWrite(pool_.bytes(entry.id));
}

void WriteBehind::Write(const Entry& entry, std::span<const std::byte> page) {
  allowance_bytes_ -= static_cast<double>(page.size());
  writer_.Write(entry.owner, pool_.key(entry.id), pool_.used_at(entry.id), page);
}

bool WriteBehind::WriteSome() {
  if (queue_.empty() || !HasRoomFor(queue_.front())) return false;
  std::vector<BlockPlace> places;
  for (const Entry& entry : queue_) {
    if (places.size() == kReadAheadBlocks) break;
    places.push_back(pool_.place(entry.id));
  }
  const size_t before = queue_.size();
  pages_.ReadEach(places, [&](std::span<const std::byte> page) {
    Write(queue_.front(), page);
    Remove(queue_.front().id, /*evicted=*/false);
    return !queue_.empty() && HasRoomFor(queue_.front());
  });
  return queue_.size() < before;
}

}  // namespace kvkeep
