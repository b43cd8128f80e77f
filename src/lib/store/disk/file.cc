#include "lib/store/disk/file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <system_error>

namespace kvkeep::disk {
namespace {

// Repeats preadv or pwritev until `parts` are done, advancing `offset`. On failure errno is set.
bool TransferAll(decltype(preadv) transfer, int descriptor, int64_t& offset,
                 std::span<iovec> parts) {
  while (!parts.empty()) {
    ssize_t done =
        transfer(descriptor, parts.data(), std::min<size_t>(parts.size(), IOV_MAX), offset);
    if (done < 0 && errno == EINTR) continue;
    if (done == 0) errno = ENODATA;
    if (done <= 0) return false;
    offset += done;
    while (!parts.empty() && done >= parts.front().iov_len) {
      done -= parts.front().iov_len;
      parts = parts.subspan(1);
    }
    if (done > 0) {
      parts.front().iov_base = static_cast<std::byte*>(parts.front().iov_base) + done;
      parts.front().iov_len -= done;
    }
  }
  return true;
}

}  // namespace

tl::unexpected<Error> FailFromErrno(std::string_view action, std::string_view path) {
  const int error = errno;
  const bool full = error == ENOSPC || error == EDQUOT || error == EFBIG;
  return Fail(full ? ErrorCode::kUnavailable : ErrorCode::kIo,
              fmt::format("disk cache: cannot {} {}: {}", action, path,
                          std::generic_category().message(error)));
}

Status File::Open(int parent, const std::string& name, int flags) {
  Close();
  name_ = name;
  descriptor_ = openat(parent, name.c_str(), flags | O_CLOEXEC, 0600);
  struct stat info{};
  if (descriptor_ < 0 || fstat(descriptor_, &info) != 0) return FailFromErrno("open", name_);
  size_bytes_ = info.st_size;
  changed_ = true;  // Its last user may not have flushed it.
  return {};
}

void File::Close() {
  if (is_open()) close(descriptor_);
  descriptor_ = -1;
  size_bytes_ = 0;
  changed_ = false;
  drops_cached_pages_ = false;
}

void File::BypassPageCache() { drops_cached_pages_ = fcntl(descriptor_, F_SETFL, O_DIRECT) != 0; }

Status File::Read(int64_t offset, std::span<iovec> parts) const {
  if (!TransferAll(preadv, descriptor_, offset, parts)) return FailFromErrno("read", name_);
  DropCachedPages();
  return {};
}

Status File::Read(int64_t offset, std::span<std::byte> bytes) const {
  iovec part{bytes.data(), bytes.size()};
  return Read(offset, std::span(&part, bytes.empty() ? 0 : 1));
}

Status File::Write(int64_t offset, std::span<iovec> parts) {
  changed_ = true;
  if (TransferAll(pwritev, descriptor_, offset, parts)) {
    size_bytes_ = std::max(size_bytes_, offset);
    return {};
  }
  const auto failure = FailFromErrno("write", name_);
  // A part of the write may have made the file longer than it is charged for.
  if (ftruncate(descriptor_, size_bytes_) != 0) return FailFromErrno("undo a write to", name_);
  return failure;
}

Status File::Write(int64_t offset, std::span<const std::byte> bytes) {
  iovec part{const_cast<std::byte*>(bytes.data()), bytes.size()};
  return Write(offset, std::span(&part, 1));
}

Status File::Destroy(int64_t offset, int64_t bytes) {
  const int64_t end = std::min(offset + bytes, size_bytes_);
  if (offset >= end) return {};
  changed_ = true;
  constexpr int kPunch = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
  if (fallocate(descriptor_, kPunch, offset, end - offset) == 0) return {};
  // Aligned, as direct I/O requires.
  alignas(kPageBytes) static std::array<std::byte, 64 * kPageBytes> zeros{};
  for (; offset < end; offset += zeros.size()) {
    const auto part = std::span(zeros).first(std::min<int64_t>(zeros.size(), end - offset));
    if (Status written = Write(offset, part); !written) return written;
  }
  return {};
}

Status File::ShrinkTo(int64_t bytes) {
  if (bytes >= size_bytes_) return {};
  changed_ = true;
  if (ftruncate(descriptor_, bytes) != 0) return FailFromErrno("shrink", name_);
  size_bytes_ = bytes;
  return {};
}

Status File::Sync() {
  if (!changed_) return {};
  if (fdatasync(descriptor_) != 0) return FailFromErrno("flush", name_);
  changed_ = false;
  DropCachedPages();
  return {};
}

bool File::WasDisturbed() const {
  struct stat info{};
  return is_open() &&
         (fstat(descriptor_, &info) != 0 || info.st_nlink == 0 || info.st_size != size_bytes_);
}

// For the whole file, so that pages that were read ahead go too.
void File::DropCachedPages() const {
  if (drops_cached_pages_) posix_fadvise(descriptor_, 0, 0, POSIX_FADV_DONTNEED);
}

}  // namespace kvkeep::disk
