#include "lib/store/disk/index_file.h"

#include <algorithm>
#include <span>
#include <utility>

#include "lib/base/check.h"

namespace kvkeep::disk {

IndexFile::Contents IndexFile::Load() {
  constexpr int64_t kSlotsPerRead = 4096;
  vacant_.clear();
  pending_.clear();
  const int64_t file_slots = file().size_bytes() / kPageBytes * kRecordsPerPage;
  Contents contents;
  int64_t slots = 0;
  // Stops at a whole read of garbage, so that garbage of any length costs little time and memory.
  for (bool sound = true; sound && slots < file_slots;) {
    const int64_t count = std::min(kSlotsPerRead, file_slots - slots);
    sound = LoadSlots(slots, count, contents);
    slots += count;
  }
  pages_ = slots / kRecordsPerPage;
  // A file that ends in a used slot was cut short. That block gives way to the vacant last slot.
  const bool ends_in_use = !contents.blocks.empty() && contents.blocks.back().slot == slots - 1;
  if (ends_in_use) {
    contents.blocks.pop_back();
    Vacate(slots - 1);
  }
  if (ends_in_use || file().size_bytes() != pages_ * kPageBytes) ++contents.damaged_records;
  return contents;
}

bool IndexFile::LoadSlots(int64_t first, int64_t count, Contents& contents) {
  std::vector<RecordBytes> records(count);
  // What cannot be read stays zero, and fails its checksum.
  std::ignore = file().Read(first * kRecordBytes, std::as_writable_bytes(std::span(records)));
  const int64_t damaged_before = contents.damaged_records;
  for (int64_t slot = first; slot < first + count; ++slot) {
    std::optional<BlockRecord> record = DecodeBlockRecord(records[slot - first]);
    if (!record) {
      ++contents.damaged_records;
      Vacate(slot);
    } else if (record->extents.empty()) {
      vacant_.insert(vacant_.end(), slot);
    } else {
      contents.blocks.push_back({slot, *std::move(record)});
    }
  }
  return contents.damaged_records - damaged_before < count;
}

int64_t IndexFile::TakeSlot() {
  KVKEEP_CHECK(vacant_.size() > 1);
  return vacant_.extract(vacant_.begin()).value();
}

void IndexFile::Vacate(int64_t slot) {
  vacant_.insert(slot);
  Put({.slot = slot});
}

Status IndexFile::Commit() {
  // One write for each run of adjacent slots.
  while (!pending_.empty()) {
    const int64_t first = pending_.begin()->first;
    std::vector<iovec> parts;
    auto next = pending_.begin();
    for (; next != pending_.end() && next->first == first + std::ssize(parts); ++next) {
      parts.push_back({next->second.data(), kRecordBytes});
    }
    if (Status written = file().Write(first * kRecordBytes, parts); !written) return written;
    pending_.erase(pending_.begin(), next);
  }
  return {};
}

int64_t IndexFile::PagesLacking(int64_t count) const {
  return PagesFor(std::max<int64_t>(count + 1 - std::ssize(vacant_), 0) * kRecordBytes);
}

Status IndexFile::Grow(int64_t added_pages) {
  if (added_pages == 0) return {};
  // Written out, and not a hole, so that a record never needs room that a full disk lacks.
  const std::vector<RecordBytes> records(added_pages * kRecordsPerPage, Encode(BlockRecord{}));
  Status grown = folder_.Create(kIndexRole).and_then([&] {
    return file().Write(pages_ * kPageBytes, std::as_bytes(std::span(records)));
  });
  if (!grown) return grown;
  for (size_t i = 0; i < records.size(); ++i) vacant_.insert(pages_ * kRecordsPerPage + i);
  pages_ += added_pages;
  return {};
}

Status IndexFile::ShrinkTo(int64_t pages) {
  pages_ = pages;
  vacant_.erase(vacant_.lower_bound(pages * kRecordsPerPage), vacant_.end());
  pending_.erase(pending_.lower_bound(pages * kRecordsPerPage), pending_.end());
  // Records that have moved are durable before their old slots go.
  return Commit().and_then([&] { return file().Sync(); }).and_then([&] {
    return file().ShrinkTo(pages * kPageBytes);
  });
}

}  // namespace kvkeep::disk
