#include "lib/store/disk/folder.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <optional>
#include <random>
#include <string_view>
#include <system_error>
#include <utility>

namespace kvkeep::disk {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "kvkeep-v";
constexpr size_t kHexDigits = 8;

std::string NameWithChecksum(std::string_view stem) {
  return fmt::format("{}{:08x}", stem,
                     static_cast<uint32_t>(Checksum(std::as_bytes(std::span(stem)), 0)));
}

std::string NameStart(int version, int role) {
  if (role < kDataFiles) return fmt::format("{}{}-data{:02}-", kPrefix, version, role);
  if (role == kIndexRole) return fmt::format("{}{}-index-", kPrefix, version);
  return fmt::format("{}{}-secrets{}-", kPrefix, version, role - kSecretRoles[0]);
}

// 0 unless some version of kvkeep made the name.
int VersionOf(std::string_view name) {
  if (!name.starts_with(kPrefix) ||
      name != NameWithChecksum(name.substr(0, name.size() - kHexDigits))) {
    return 0;
  }
  int version = 0;
  std::from_chars(name.data() + kPrefix.size(), name.data() + name.size(), version);
  return version;
}

std::optional<int> RoleOf(std::string_view name) {
  for (int role = 0; role < kRoles; ++role) {
    if (name.starts_with(NameStart(kFormatVersion, role))) return role;
  }
  return std::nullopt;
}

// The limit holds by either measure: a sparse file is longer than its blocks, and a small one
// shorter.
int64_t Footprint(const struct stat& info) {
  return std::max<int64_t>(info.st_size, info.st_blocks * S_BLKSIZE);
}

struct Run {
  int64_t offset_bytes() const { return extent.first_page() * kPageBytes; }

  Extent extent;
  std::vector<iovec> parts;
};

std::vector<Run> MergeIntoRuns(std::span<const Payload> payloads) {
  std::vector<std::pair<Extent, std::byte*>> pieces;
  for (auto [extents, memory] : payloads) {
    for (const Extent& extent : extents) {
      pieces.emplace_back(extent, memory);
      memory += extent.pages * kPageBytes;
    }
  }
  std::ranges::sort(pieces, {}, [](const auto& piece) { return piece.first.address; });
  std::vector<Run> runs;
  for (const auto& [extent, memory] : pieces) {
    if (runs.empty() || runs.back().extent.end() != extent.address) {
      runs.push_back({{extent.address, 0}, {}});
    }
    runs.back().extent.pages += extent.pages;
    runs.back().parts.push_back({memory, static_cast<size_t>(extent.pages * kPageBytes)});
  }
  return runs;
}

}  // namespace

std::string MakeFileName(int version, int role) {
  return NameWithChecksum(
      fmt::format("{}{:08x}", NameStart(version, role), std::random_device()()));
}

Status Folder::Open() {
  for (File& file : files_) file.Close();
  duplicates_.clear();
  foreign_bytes_ = 0;
  if (Status locked = Lock(); !locked) return locked;
  if (Status surveyed = Survey(path_ / "", false); !surveyed) return surveyed;
  std::error_code error;
  fs::recursive_directory_iterator entry(path_, fs::directory_options::skip_permission_denied,
                                         error);
  for (; !error && entry != fs::end(entry); entry.increment(error)) {
    if (Status surveyed = Survey(entry->path(), entry.depth() == 0); !surveyed) return surveyed;
  }
  errno = error.value();
  if (error) return FailFromErrno("list", path_.native());
  return {};
}

Status Folder::Survey(const fs::path& path, bool may_be_ours) {
  struct stat info{};
  if (lstat(path.c_str(), &info) != 0) {
    return errno == ENOENT ? Status() : FailFromErrno("measure", path.native());
  }
  const std::string name = path.filename();
  const int version = may_be_ours && S_ISREG(info.st_mode) ? VersionOf(name) : 0;
  if (version > kFormatVersion) {
    return Fail(
        ErrorCode::kUnsupported,
        fmt::format("the disk cache {} has format version {}, and this kvkeep reads version "
                    "{}: upgrade kvkeep, or use another folder",
                    path_.native(), version, kFormatVersion));
  }
  const std::optional<int> role = version == kFormatVersion ? RoleOf(name) : std::nullopt;
  if (!role) {
    foreign_bytes_ += Footprint(info);
  } else if (files_[*role].is_open()) {
    duplicates_.push_back(name);
  } else {
    return OpenFile(*role, name, 0);
  }
  return {};
}

Status Folder::Lock() {
  if (HoldsDirectory()) return {};
  Unlock();
  std::error_code ignored;  // mkdir names the cause.
  fs::create_directories((path_ / "").parent_path().parent_path(), ignored);
  if (mkdir(path_.c_str(), 0700) != 0 && errno != EEXIST) {
    return FailFromErrno("make the folder", path_.native());
  }
  if (Status opened = directory_.Open(AT_FDCWD, path_, O_DIRECTORY); !opened) return opened;
  if (flock(directory_.descriptor(), LOCK_EX | LOCK_NB) == 0) return {};
  const bool in_use = errno == EWOULDBLOCK;
  const auto failure = FailFromErrno("lock", path_.native());
  directory_.Close();
  if (!in_use) return failure;
  return Fail(
      ErrorCode::kUnavailable,
      fmt::format("the disk cache {} is in use by another process; two would overwrite each "
                  "other's blocks, so give each its own folder",
                  path_.native()));
}

// Closing alone would leave the lock with any child that has forked and not yet run its program.
void Folder::Unlock() {
  if (directory_.is_open()) flock(directory_.descriptor(), LOCK_UN);
  directory_.Close();
}

// False if the path now leads to another directory, whose lock we do not have.
bool Folder::HoldsDirectory() const {
  struct stat held{};
  struct stat named{};
  return directory_.is_open() && fstat(directory_.descriptor(), &held) == 0 &&
         stat(path_.c_str(), &named) == 0 && held.st_dev == named.st_dev &&
         held.st_ino == named.st_ino;
}

Status Folder::DeleteDuplicates() {
  for (const std::string& name : duplicates_) {
    if (unlinkat(directory_.descriptor(), name.c_str(), 0) != 0) {
      return FailFromErrno("delete", name);
    }
  }
  return {};
}

Status Folder::Create(int role) {
  if (files_[role].is_open()) return {};
  has_new_entries_ = true;
  return OpenFile(role, MakeFileName(kFormatVersion, role), O_CREAT | O_EXCL);
}

Status Folder::OpenFile(int role, const std::string& name, int flags) {
  Status opened = files_[role].Open(directory_.descriptor(), name, O_RDWR | O_NOFOLLOW | flags);
  if (opened && role < kDataFiles) files_[role].BypassPageCache();
  return opened;
}

bool Folder::Read(std::span<const Payload> payloads) const {
  for (Run& run : MergeIntoRuns(payloads)) {
    if (!files_[run.extent.file()].Read(run.offset_bytes(), run.parts)) return false;
  }
  return true;
}

Status Folder::Write(std::span<const Payload> payloads) {
  for (Run& run : MergeIntoRuns(payloads)) {
    const int role = run.extent.file();
    Status written =
        Create(role).and_then([&] { return files_[role].Write(run.offset_bytes(), run.parts); });
    if (!written) return written;
  }
  return {};
}

Status Folder::Destroy(std::vector<Extent> extents) {
  std::ranges::sort(extents, {}, &Extent::address);
  for (size_t i = 0; i < extents.size();) {
    Extent run = extents[i];
    for (++i; i < extents.size() && extents[i].address == run.end(); ++i) {
      run.pages += extents[i].pages;
    }
    Status destroyed =
        files_[run.file()].Destroy(run.first_page() * kPageBytes, run.pages * kPageBytes);
    if (!destroyed) return destroyed;
  }
  return {};
}

Status Folder::Sync() {
  // The data files have the lowest roles, and so go first.
  for (File& file : files_) {
    if (Status synced = file.Sync(); !synced) return synced;
  }
  if (has_new_entries_ && fsync(directory_.descriptor()) != 0) {
    return FailFromErrno("flush", path_.native());
  }
  has_new_entries_ = false;
  return {};
}

bool Folder::WasDisturbed() const {
  return !HoldsDirectory() || std::ranges::any_of(files_, &File::WasDisturbed);
}

}  // namespace kvkeep::disk
