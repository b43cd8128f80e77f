// The store's directory: its lock, which of its files are ours, and the size of all else in it.
// Owns the open files. One thread at a time, though any may read a data file that holds a block.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "kvkeep/result.h"
#include "lib/store/disk/file.h"
#include "lib/store/disk/record.h"

namespace kvkeep::disk {

inline constexpr int kFormatVersion = 1;

// A file's role is its number among the data files, or one of these.
inline constexpr int kIndexRole = kDataFiles;
inline constexpr std::array<int, 2> kSecretRoles = {kDataFiles + 1, kDataFiles + 2};
inline constexpr int kRoles = kDataFiles + 3;

// A new name, which carries a checksum of itself. That marks a file as ours, and gives its version,
// whatever becomes of its content.
std::string MakeFileName(int version, int role);

struct Payload {
  std::span<const Extent> extents;
  std::byte* memory;  // Aligned to a page, and as long as the extents together.
};

class Folder {
 public:
  explicit Folder(std::filesystem::path path) : path_(std::move(path)) {}
  ~Folder() { Unlock(); }

  // Makes and locks the directory if need be, and opens our files afresh. Changes none of them.
  Status Open();
  // Deletes files of ours whose role another file has.
  Status DeleteDuplicates();

  // Makes the file unless it exists. Until then, it is closed and has size 0.
  Status Create(int role);
  File& file(int role) { return files_[role]; }

  // These make one system call for each run of adjacent extents. Read is true if it read them all.
  bool Read(std::span<const Payload> payloads) const;
  Status Write(std::span<const Payload> payloads);
  Status Destroy(std::vector<Extent> extents);

  // Makes every change durable: the data before the index that refers to it.
  Status Sync();

  // Whether someone else has deleted the directory, or deleted or resized a file of ours.
  bool WasDisturbed() const;

  // What the directory itself and all that is not ours took at Open.
  int64_t foreign_bytes() const { return foreign_bytes_; }

 private:
  Status Lock();
  void Unlock();
  bool HoldsDirectory() const;
  Status Survey(const std::filesystem::path& path, bool may_be_ours);
  Status OpenFile(int role, const std::string& name, int flags);

  const std::filesystem::path path_;
  File directory_;
  std::array<File, kRoles> files_;
  std::vector<std::string> duplicates_;
  int64_t foreign_bytes_ = 0;
  bool has_new_entries_ = false;
};

}  // namespace kvkeep::disk
