// One open file of the disk store, which remembers the size that it should have. Owns its
// descriptor. Any thread may read; one thread at a time does all else.
#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "kvkeep/result.h"

namespace kvkeep::disk {

// The unit of direct I/O, and of all accounting.
inline constexpr int64_t kPageBytes = 4096;

constexpr int64_t PagesFor(int64_t bytes) { return (bytes + kPageBytes - 1) / kPageBytes; }

// The failure that errno describes: kUnavailable for a lack of space, else kIo.
tl::unexpected<Error> FailFromErrno(std::string_view action, std::string_view path);

class File {
 public:
  File() = default;
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() { Close(); }

  // Opens `name` in the directory `parent`, with O_CLOEXEC and `flags`.
  Status Open(int parent, const std::string& name, int flags);
  void Close();

  // From now on, uses direct I/O or else drops pages from the cache. Transfers must be aligned.
  void BypassPageCache();

  // These transfer everything or fail. Those that take `parts` use them up.
  Status Read(int64_t offset, std::span<iovec> parts) const;
  Status Read(int64_t offset, std::span<std::byte> bytes) const;
  Status Write(int64_t offset, std::span<iovec> parts);
  Status Write(int64_t offset, std::span<const std::byte> bytes);

  // Punches a hole, or writes zeros where the file system has no holes.
  Status Destroy(int64_t offset, int64_t bytes);
  // Does nothing to a file that is no longer than `bytes`.
  Status ShrinkTo(int64_t bytes);
  // Does nothing unless the file has changed.
  Status Sync();

  // Whether someone else has deleted the file or changed its size.
  bool WasDisturbed() const;

  bool is_open() const { return descriptor_ >= 0; }
  int descriptor() const { return descriptor_; }
  int64_t size_bytes() const { return size_bytes_; }

 private:
  void DropCachedPages() const;

  int descriptor_ = -1;
  std::string name_;
  int64_t size_bytes_ = 0;
  bool changed_ = false;
  bool drops_cached_pages_ = false;
};

}  // namespace kvkeep::disk
