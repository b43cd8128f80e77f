#include "lib/store/erasure_ledger.h"

#include <algorithm>
#include <chrono>
#include <string>
#include <system_error>
#include <tuple>
#include <utility>

#include "lib/base/files.h"

namespace kvkeep {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxGarbageBytes = size_t{1} << 20;
// Two changes to a folder may get the same time if they are closer than this.
constexpr std::chrono::seconds kFileTimeStep{2};

void RemoveLedgerFile(const fs::path& file) {
  std::error_code ignored;  // One that stays only repeats work that is done.
  fs::remove(file, ignored);
}

}  // namespace

ErasureLedger::ErasureLedger(fs::path directory, Keyring& keyring)
    : directory_(std::move(directory)), keyring_(keyring) {
  std::ignore = Read();  // Sync reports it.
}

Status ErasureLedger::Sync() {
  const std::scoped_lock lock(mutex_);
  Status read = Read();
  for (const auto& [name, generation] : keyring_.Generations()) {
    // A first secret has a negative generation, so only those of erasures are saved.
    if (generation <= std::max<int64_t>(saved_generations_[name], 0)) continue;
    Status saved = WritePrivateFile(directory_ / ToHex(name),
                                    std::string(name.begin(), name.end()) + keyring_.RecordOf(name),
                                    IfPresent::kReplace);
    if (!saved) return saved;
    saved_generations_[name] = generation;
  }
  for (const fs::path& file : std::exchange(duplicates_, {})) RemoveLedgerFile(file);
  return read;
}

// A file is a tenant's name and then its record, and is called by the name in hexadecimal.
Status ErasureLedger::Read() {
  // It runs in every pass of upkeep, so an unchanged folder costs only a stat.
  std::error_code absent;
  const fs::file_time_type version = fs::last_write_time(directory_, absent);
  if (!absent && version == read_version_) return {};
  const bool settled = !absent && version < fs::file_time_type::clock::now() - kFileTimeStep;
  const Result<std::vector<fs::path>> files = ListFolder(directory_);
  if (!files) return Fail(files.error());
  // Another process may have written an older secret over ours.
  saved_generations_.clear();
  for (const fs::path& file : *files) {
    const Result<std::string> content = ReadSmallFile(file, sizeof(Digest) + kMaxSecretRecordBytes);
    if (!content || content->size() < sizeof(Digest)) continue;
    Digest name;
    std::copy_n(content->begin(), name.size(), name.begin());
    const std::string_view record = std::string_view(*content).substr(name.size());
    if (!keyring_.Learn(name, record)) continue;
    if (file.filename() == ToHex(name)) {
      saved_generations_[name] = keyring_.Open(name, record)->generation;
    } else if (!file.has_extension()) {  // A draft has one.
      duplicates_.insert(file);
    }
  }
  if (settled) read_version_ = version;
  return {};
}

// A file is a run of tags.
std::set<OwnerTag> ErasureLedger::LoadGarbage(std::string_view location) const {
  std::set<OwnerTag> tags;
  for (const fs::path& file : GarbageFiles(location)) {
    const std::string bytes = ReadSmallFile(file, kMaxGarbageBytes).value_or("");
    OwnerTag tag;
    for (size_t at = 0; at + tag.size() <= bytes.size(); at += tag.size()) {
      std::copy_n(&bytes[at], tag.size(), tag.begin());
      tags.insert(tag);
    }
  }
  return tags;
}

Status ErasureLedger::UpdateGarbage(std::string_view location, const std::set<OwnerTag>& before,
                                    const std::set<OwnerTag>& after) const {
  return WithFileLock(GarbageFile(location).replace_filename(".lock"), [&] {
    const std::vector<fs::path> files = GarbageFiles(location);
    // Read again under the lock, since other processes keep their tags in the same file.
    std::set<OwnerTag> tags = LoadGarbage(location);
    for (const OwnerTag& tag : before) tags.erase(tag);
    tags.insert(after.begin(), after.end());
    std::string bytes;
    for (const OwnerTag& tag : tags) bytes.append(tag.begin(), tag.end());
    return WritePrivateFile(GarbageFile(location), bytes, IfPresent::kReplace).map([&] {
      for (const fs::path& file : files) {
        if (file != GarbageFile(location)) RemoveLedgerFile(file);
      }
    });
  });
}

bool ErasureLedger::IsErasingAll(std::string_view location) const {
  std::error_code absent;
  return fs::exists(ErasingAllFile(location), absent);
}

Status ErasureLedger::SetErasingAll(std::string_view location, bool on) const {
  if (on) return WritePrivateFile(ErasingAllFile(location), "", IfPresent::kReplace);
  RemoveLedgerFile(ErasingAllFile(location));
  return {};
}

fs::path ErasureLedger::GarbageFile(std::string_view location) const {
  return directory_ / "garbage-v1" / ToHex(Hasher().Add("location", location).Finish());
}

// The store's own, and any that were moved in beside it.
std::vector<fs::path> ErasureLedger::GarbageFiles(std::string_view location) const {
  const fs::path own = GarbageFile(location);
  std::vector<fs::path> files = ListFolder(own.parent_path()).value_or(std::vector{own});
  std::erase_if(files, [&](const fs::path& file) {
    return !file.native().starts_with(own.native()) || file.has_extension();
  });
  return files;
}

fs::path ErasureLedger::ErasingAllFile(std::string_view location) const {
  return directory_ / "all-v1" /
         ToHex(Hasher().Add("key", keyring_.KeyId()).Add("location", location).Finish());
}

}  // namespace kvkeep
