#include "lib/store/disk/volume.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <ranges>
#include <unordered_set>
#include <utility>

#include "lib/store/disk/folder.h"

namespace kvkeep::disk {
namespace {

// Hits change only memory, and reach the index this often.
constexpr std::chrono::seconds kRecencyInterval{60};

// Among small blocks, eviction by recency alone would take nearly all before it left holes that are
// long enough for such a block's few extents.
constexpr int64_t kLargeBlockPages = (int64_t{4} << 20) / kPageBytes;

int64_t PagesOf(const StoredBlock* block) { return std::ssize(block->payload) / kPageBytes; }

int64_t PagesOf(const std::vector<const StoredBlock*>& batch) {
  int64_t pages = 0;
  for (const StoredBlock* block : batch) pages += PagesOf(block);
  return pages;
}

Status Validate(const StoredBlock& block, int64_t room_pages) {
  const int64_t bytes = std::ssize(block.payload);
  if (bytes == 0 || bytes % kPageBytes != 0 ||
      reinterpret_cast<uintptr_t>(block.payload.data()) % kPageBytes != 0) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("a block's size and address must be multiples of {}", kPageBytes));
  }
  const int64_t max_bytes = std::min((room_pages - 1) * kPageBytes, kMaxPayloadBytes);
  if (bytes <= max_bytes) return {};
  return Fail(ErrorCode::kInvalidArgument,
              fmt::format("a block of {} bytes is too large for this disk cache, which takes {}",
                          bytes, max_bytes));
}

}  // namespace

Volume::Volume(const DiskStoreOptions& options)
    : options_(options), folder_(options.directory), catalog_(options.store.ttl) {}

Volume::~Volume() {
  if (!recovered_ || folder_.WasDisturbed()) return;
  SaveRecency();
  std::ignore = Flush();
  std::ignore = secrets_.Repair();
}

Status Volume::Write(std::span<const StoredBlock> blocks, int64_t quota_bytes) {
  const Result<Batch> batch = SelectMissing(blocks, quota_bytes);
  if (!batch) return Fail(batch.error());
  if (batch->empty()) return {};
  const OwnerTag& owner = blocks.front().name.owner;
  const int64_t pages = PagesOf(*batch);
  while (quota_bytes > 0 && (catalog_.PagesOf(owner) + pages) * kPageBytes > quota_bytes) {
    Evict(catalog_.LeastRecentOf(owner));
  }
  Status stored = Store(*batch);
  if (stored || stored.error().code != ErrorCode::kUnavailable) return stored;

  // The disk is full, short of our capacity: trade old blocks for the new ones.
  const int64_t kept_pages = catalog_.pages() - pages;
  if (kept_pages < 0) return stored;
  const auto next_victim = [&]() -> Catalog::Block {
    if (catalog_.pages() <= kept_pages) return nullptr;
    ++evicted_blocks_;
    return catalog_.Victim();
  };
  return Destroy(next_victim).and_then([&] { return Store(*batch); });
}

// The missing blocks, as far as they fit beside those before them: a prompt's start is worth most.
Result<Volume::Batch> Volume::SelectMissing(std::span<const StoredBlock> blocks,
                                            int64_t quota_bytes) {
  const int64_t room_pages = budget_pages_ - secrets_.pages() - index_.pages() - 1;
  std::vector<BlockName> names;
  for (const StoredBlock& block : blocks) {
    if (Status valid = Validate(block, room_pages); !valid) return Fail(valid.error());
    names.push_back(block.name);
  }
  const std::vector<bool> present = catalog_.Touch(names);
  Batch batch;
  std::unordered_set<Digest, DigestHash> seen;
  int64_t pages = 0;
  for (size_t i = 0; i < blocks.size(); ++i) {
    if (catalog_.IsExpired(blocks[i].used_at) || !seen.insert(names[i].id).second) continue;
    // Those that are present count too, or the batch could evict its own start.
    pages += PagesOf(&blocks[i]);
    if (quota_bytes > 0 && pages * kPageBytes > quota_bytes) break;
    if (pages + index_.PagesLacking(std::ssize(batch) + 1) > room_pages + 1) break;
    if (present[i]) continue;
    // An expired block of this name may still be here.
    if (Status removed = Destroy([&] { return catalog_.Find(names[i].id); }); !removed) {
      return Fail(removed.error());
    }
    batch.push_back(&blocks[i]);
  }
  return batch;
}

Status Volume::Store(const Batch& batch) {
  // Evicting for the whole batch first lets it lie in one run.
  const int64_t pages = PagesOf(batch);
  const auto index_pages = [&] { return index_.PagesLacking(std::ssize(batch)); };
  while (space_.free_pages() + spare_pages() < pages + index_pages() && Evict(catalog_.Victim())) {
  }
  Status indexed = MakeSpare(index_pages()).and_then([&] { return index_.Grow(index_pages()); });
  if (!indexed) return indexed;

  std::vector<IndexedBlock> placed = Allocate(batch);
  std::vector<Payload> payloads;
  payloads.reserve(placed.size());
  for (size_t i = 0; i < placed.size(); ++i) {
    payloads.push_back(
        {placed[i].record.extents, const_cast<std::byte*>(batch[i]->payload.data())});
  }
  // The evicted blocks' records are cleared before their pages are written again.
  Status written = index_.Commit().and_then([&] { return folder_.Write(payloads); });
  if (written) return Publish(std::move(placed));
  for (const IndexedBlock& block : placed) space_.Release(block.record.extents);
  // What the failed write was charged for is given back.
  return TrimFiles().and_then([&] { return written; });
}

// Finds pages for as many of the batch, from its start, as fit.
std::vector<IndexedBlock> Volume::Allocate(const Batch& batch) {
  std::vector<IndexedBlock> placed;
  for (const StoredBlock* block : batch) {
    const int64_t pages = PagesOf(block);
    std::vector<Extent> extents;
    while ((extents = space_.Allocate(pages, spare_pages())).empty()) {
      const bool scattered = space_.free_pages() + spare_pages() > pages + pages / 4;
      if (pages >= kLargeBlockPages && scattered && WidenLongestHoles()) continue;
      if (Evict(catalog_.Victim())) continue;
      // All blocks are gone, yet the free pages lie in too many files.
      if (space_.free_pages() == 0 || !placed.empty() || !TrimFiles()) return placed;
    }
    placed.push_back({.record = {.name = block->name,
                                 .used_at = block->used_at,
                                 .seal = block->seal,
                                 .numerics_id = options_.store.numerics_id,
                                 .extents = std::move(extents)}});
  }
  return placed;
}

bool Volume::WidenLongestHoles() {
  const std::vector<Extent> holes = space_.LongestFree();
  // Holes that are whole files can be one extent together, as growth.
  const auto is_file = [&](Extent hole) { return hole.pages == space_.file_pages(hole.file()); };
  if (std::ranges::any_of(holes, is_file)) return index_.Commit() && TrimFiles();
  return Evict(catalog_.LeastRecentBeside(holes));
}

Status Volume::Publish(std::vector<IndexedBlock> placed) {
  for (IndexedBlock& block : placed) block.slot = index_.TakeSlot();
  // The first is added last, as the most recent, so that a prompt is evicted from its end.
  for (IndexedBlock& block : std::views::reverse(placed)) {
    const Digest id = block.record.name.id;
    written_bytes_ += block.record.pages() * kPageBytes;
    catalog_.Add(std::move(block));
    index_.Put(catalog_.Copy(catalog_.Find(id)));
  }
  return index_.Commit();
}

Status Volume::Flush() {
  if (!recovered_) return EnsureRecovered();
  return index_.Commit().and_then([&] { return folder_.Sync(); });
}

Status Volume::Remove(const BlockName& name) {
  return Destroy([&] {
    const Catalog::Block block = catalog_.Find(name.id);
    return block != nullptr && block->record.name.owner == name.owner ? block : nullptr;
  });
}

Status Volume::RemoveUnreadable(const BlockName& name) {
  if (catalog_.Find(name.id) != nullptr) ++damaged_entries_;
  return Remove(name);
}

Status Volume::EraseOwners(const std::set<OwnerTag>& owners) {
  for (const OwnerTag& owner : owners) {
    while (const Catalog::Block block = catalog_.LeastRecentOf(owner)) Drop(block);
  }
  // All free pages, since some may hold their evicted or half-written blocks.
  return index_.Commit()
      .and_then([&] { return folder_.Destroy(space_.FreeExtents()); })
      .and_then([&] { return folder_.Sync(); });
}

Status Volume::EnforceQuotas(const std::map<OwnerTag, int64_t>& quota_bytes) {
  for (const auto& [owner, bytes] : quota_bytes) {
    while (bytes > 0 && catalog_.PagesOf(owner) * kPageBytes > bytes) {
      Evict(catalog_.LeastRecentOf(owner));
    }
  }
  return index_.Commit();
}

Status Volume::Expire() {
  if (std::chrono::steady_clock::now() - recency_saved_at_ >= kRecencyInterval) SaveRecency();
  return Destroy([&] { return catalog_.AnyExpired(); });
}

Result<bool> Volume::SwapSecret(const Digest& name, std::string_view expected,
                                std::string_view desired) {
  if (desired.size() > kMaxSecretRecordBytes) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("a secret record has at most {} bytes", kMaxSecretRecordBytes));
  }
  if (secrets_.Get(name) != expected) return false;
  const int64_t pages = secrets_.PagesLacking(name);
  if (secrets_.pages() + pages + kMinBlockRoomPages > budget_pages_) {
    return Fail(ErrorCode::kUnavailable, "the disk cache is too small for another secret");
  }
  return MakeSpare(pages).and_then([&] { return secrets_.Set(name, desired); }).map([] {
    return true;
  });
}

BlockStoreStats Volume::stats() const {
  return {.bytes = catalog_.pages() * kPageBytes,
          .evicted_blocks = evicted_blocks_,
          .written_bytes = written_bytes_,
          .damaged_entries = damaged_entries_};
}

std::vector<Extent> Volume::Drop(Catalog::Block block) {
  IndexedBlock taken = catalog_.Take(block);
  index_.Vacate(taken.slot);
  space_.Release(taken.record.extents);
  return std::move(taken.record.extents);
}

bool Volume::Evict(Catalog::Block block) {
  if (block == nullptr) return false;
  Drop(block);
  ++evicted_blocks_;
  return true;
}

Status Volume::Destroy(const std::function<Catalog::Block()>& next) {
  std::vector<Extent> extents;
  while (const Catalog::Block block = next()) {
    for (const Extent& extent : Drop(block)) extents.push_back(extent);
  }
  return index_.Commit().and_then([&] { return folder_.Destroy(std::move(extents)); });
}

Status Volume::MakeSpare(int64_t pages) {
  while (spare_pages() < pages) {
    Status trimmed = index_.Commit().and_then([&] { return TrimFiles(); });
    if (!trimmed || spare_pages() >= pages) return trimmed;
    // Only a block at the end of a file can give pages back.
    Catalog::Block victim = nullptr;
    int64_t lowest_recency = std::numeric_limits<int64_t>::max();
    for (int file = 0; file < kDataFiles; ++file) {
      const Catalog::Block last = catalog_.LastInFile(file);
      if (last == nullptr) continue;
      const int64_t recency = catalog_.Copy(last).record.recency;
      if (recency < lowest_recency) std::tie(victim, lowest_recency) = std::pair(last, recency);
    }
    if (!Evict(victim)) return Fail(ErrorCode::kUnavailable, "the disk cache has no room left");
  }
  return {};
}

Status Volume::TrimFiles() {
  for (int file = 0; file < kDataFiles; ++file) {
    space_.TrimFile(file);
    Status shrunk = folder_.file(file).ShrinkTo(space_.file_pages(file) * kPageBytes);
    if (!shrunk) {
      recovered_ = false;  // The file is longer than what it is charged.
      return shrunk;
    }
  }
  return {};
}

void Volume::SaveRecency() {
  for (const Catalog::Block block : catalog_.TakeTouched()) index_.Put(catalog_.Copy(block));
  recency_saved_at_ = std::chrono::steady_clock::now();
}

int64_t Volume::spare_pages() const {
  return budget_pages_ - space_.charged_pages() - index_.pages() - secrets_.pages();
}

}  // namespace kvkeep::disk
