// The secret records, in two identical files. One is durable before the other is touched, so a
// crash, or damage to either, loses nothing. Borrows the folder. Any thread may call Get and All,
// which never wait for I/O; one thread at a time does all else.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/result.h"
#include "lib/store/disk/folder.h"
#include "lib/store/disk/record.h"

namespace kvkeep::disk {

class SecretFiles {
 public:
  static constexpr int64_t kMaxRecords = 65536;

  explicit SecretFiles(Folder& folder) : folder_(folder) {}

  // Takes the latest of each record from the files and from memory. Writes nothing, and returns
  // the number of damaged or missing copies.
  int64_t Load();
  // Cuts off whatever lies past the pages that are charged for.
  Status Trim();
  // Writes those copies that differ from memory.
  Status Repair();

  std::string Get(const Digest& name) const;
  std::map<Digest, std::string> All() const;
  // A record is replaced in place, so only a new name can need pages.
  int64_t PagesLacking(const Digest& name) const;
  Status Set(const Digest& name, std::string_view value);

  // Of both files.
  int64_t pages() const { return 2 * PagesOfOneFile(records_.size()); }

 private:
  static int64_t PagesOfOneFile(int64_t records);
  std::vector<RecordBytes> ReadCopy(int role) const;
  Status RepairCopy(int role);
  Status WriteCopy(int role, int64_t slot, const SecretRecord& record);

  Folder& folder_;
  mutable std::mutex mutex_;           // Held to change the next two, and by Get.
  std::vector<SecretRecord> records_;  // By slot.
  std::map<Digest, int64_t> slots_;
};

}  // namespace kvkeep::disk
