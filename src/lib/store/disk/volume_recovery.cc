// Brings a folder in any state to one that is consistent and within the capacity.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "lib/store/disk/volume.h"

namespace kvkeep::disk {
namespace {

// For the directory's growth, and the file system's maps of the index and secret files.
constexpr int64_t kReservedPages = 8;
// For its maps of the data files. On ext4 they take at most 24 bytes for each page.
constexpr int64_t kMapShare = 128;
constexpr int64_t kMinDataFilePages = 256;

}  // namespace

Status Volume::EnsureRecovered() {
  if (recovered_ && !folder_.WasDisturbed()) return {};
  const int64_t blocks_before = catalog_.size();
  const int64_t counted_before = damaged_entries_ + evicted_blocks_;
  Status recovered = Recover();
  recovered_ = recovered.has_value();
  // A block whose record vanished with the rest leaves no trace for Recover to count.
  const int64_t counted = damaged_entries_ + evicted_blocks_ - counted_before;
  damaged_entries_ += std::max<int64_t>(blocks_before - catalog_.size() - counted, 0);
  return recovered;
}

Status Volume::Recover() {
  // This also waits for all readers, before their files are closed.
  while (const Catalog::Block block = catalog_.LeastRecent()) catalog_.Take(block);
  if (Status opened = folder_.Open(); !opened) return opened;
  damaged_entries_ += secrets_.Load();
  if (Status budgeted = SetBudget(); !budgeted) return budgeted;
  damaged_entries_ += RecoverBlocks();
  // Nothing has been written so far, so a folder that is refused is as it was.
  Status shrunk =
      folder_.DeleteDuplicates().and_then([&] { return secrets_.Trim(); }).and_then([&] {
        return ShrinkToBudget();
      });
  if (!shrunk) return shrunk;
  // A full disk must not keep the store from opening. SwapSecret tries again.
  Status repaired = secrets_.Repair();
  return repaired || repaired.error().code == ErrorCode::kUnavailable ? Status() : repaired;
}

Status Volume::SetBudget() {
  const int64_t pages = (options_.capacity_bytes - folder_.foreign_bytes()) / kPageBytes;
  budget_pages_ = pages - pages / kMapShare - kReservedPages;
  const int64_t needed_pages = secrets_.pages() + kMinBlockRoomPages;
  if (budget_pages_ >= needed_pages) return {};
  const int64_t needed_bytes = (needed_pages + kReservedPages) * kPageBytes;
  return Fail(
      ErrorCode::kInvalidArgument,
      fmt::format("a disk cache size of {} bytes is too small: the cache needs at least {}, "
                  "beside the {} that the folder {} and other files in it take",
                  options_.capacity_bytes, needed_bytes + needed_bytes / (kMapShare - 1),
                  folder_.foreign_bytes(), options_.directory.native()));
}

// Returns the number of records that it dropped as damaged.
int64_t Volume::RecoverBlocks() {
  std::array<int64_t, kDataFiles> file_pages{};
  for (int file = 0; file < kDataFiles; ++file) {
    file_pages[file] = folder_.file(file).size_bytes() / kPageBytes;
  }
  space_ = Space(file_pages, std::max(budget_pages_ / kDataFiles, kMinDataFilePages));
  auto [blocks, damaged] = index_.Load();
  if (index_.pages() == 0 && space_.charged_pages() > 0) ++damaged;

  // After a power loss, an old record may name pages that a later one has. The later one wins.
  std::vector<IndexedBlock*> order(blocks.size());
  std::iota(order.begin(), order.end(), blocks.data());
  std::ranges::sort(order, std::greater(), [](auto* block) { return block->record.recency; });
  std::erase_if(order, [&](const IndexedBlock* block) {
    if (space_.Claim(block->record.extents)) return false;
    index_.Vacate(block->slot);
    ++damaged;
    return true;
  });
  // Oldest first, which rebuilds the order of use. Of two blocks with one id, the later stays.
  for (; !order.empty(); order.pop_back()) {
    if (const Catalog::Block twin = catalog_.Find(order.back()->record.name.id)) {
      Drop(twin);
      ++damaged;
    }
    catalog_.Add(std::move(*order.back()));
  }
  return damaged;
}

// By the mean worth of their pages, taking that of the nth most recent page to be 1 / n.
std::vector<int> Volume::FilesColdestFirst() const {
  std::array<double, kDataFiles> heat{};
  int64_t rank_pages = 0;
  for (const Catalog::Block block : catalog_.MostRecentFirst()) {
    rank_pages += block->record.pages();
    for (const Extent& extent : block->record.extents) {
      heat[extent.file()] +=
          static_cast<double>(extent.pages) / rank_pages / space_.file_pages(extent.file());
    }
  }
  std::vector<int> files(kDataFiles);
  std::iota(files.begin(), files.end(), 0);
  std::ranges::sort(files, {}, [&](int file) { return heat[file]; });
  return files;
}

Status Volume::ShrinkToBudget() {
  const auto index_pages = [&] { return IndexFile::PagesToHold(catalog_.size()); };
  const auto too_large = [&] { return spare_pages() + index_.pages() < index_pages(); };
  for (int file = 0; file < kDataFiles; ++file) space_.TrimFile(file);
  if (too_large()) {
    for (const int file : FilesColdestFirst()) {
      while (too_large() && (space_.TrimFile(file) || Evict(catalog_.LastInFile(file)))) {
      }
    }
  }
  // The records move to the front, which leaves the last slot vacant.
  const int64_t end_slot = index_pages() * kRecordsPerPage - 1;
  for (const Catalog::Block block : catalog_.MostRecentFirst()) {
    if (block->slot < end_slot) continue;
    index_.Vacate(block->slot);
    catalog_.Move(block, index_.TakeSlot());
    index_.Put(catalog_.Copy(block));
  }
  return TrimFiles().and_then([&] { return index_.ShrinkTo(index_pages()); });
}

}  // namespace kvkeep::disk
