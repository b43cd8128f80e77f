// The index: an array of block records, changed in place. Its last slot is always vacant, which
// shows that the file was not cut short. Borrows the folder. Not thread-safe.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <vector>

#include "kvkeep/result.h"
#include "lib/store/disk/folder.h"
#include "lib/store/disk/record.h"

namespace kvkeep::disk {

struct IndexedBlock {
  int64_t slot = 0;
  BlockRecord record;
};

class IndexFile {
 public:
  struct Contents {
    std::vector<IndexedBlock> blocks;
    int64_t damaged_records = 0;
  };

  explicit IndexFile(Folder& folder) : folder_(folder) {}

  // Starts afresh from the file. Damaged slots become vacant.
  Contents Load();

  // A vacant slot, which Grow must have provided.
  int64_t TakeSlot();
  // These two reach the file at the next Commit.
  void Put(const IndexedBlock& block) { pending_[block.slot] = Encode(block.record); }
  void Vacate(int64_t slot);
  // What fails stays pending.
  Status Commit();

  // How many pages must be added to make room for `count` more records.
  int64_t PagesLacking(int64_t count) const;
  Status Grow(int64_t added_pages);
  // No slot past those of `pages` may be in use.
  Status ShrinkTo(int64_t pages);

  static int64_t PagesToHold(int64_t count) { return count > 0 ? count / kRecordsPerPage + 1 : 0; }
  int64_t pages() const { return pages_; }

 private:
  // Returns whether any of them was sound.
  bool LoadSlots(int64_t first, int64_t count, Contents& contents);
  File& file() { return folder_.file(kIndexRole); }

  Folder& folder_;
  int64_t pages_ = 0;
  std::set<int64_t> vacant_;
  std::map<int64_t, RecordBytes> pending_;
};

}  // namespace kvkeep::disk
