// Keeps, outside every tier, the secret of each tenant that has had an erasure, and what each store
// has yet to delete. So an erasure that a tier has not finished survives a restart, and a tier
// restored from a backup cannot undo one. Processes that share the folder hear of each other's
// erasures through it. Thread-safe.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string_view>
#include <vector>

#include "kvkeep/result.h"
#include "lib/store/keyring.h"

namespace kvkeep {

class ErasureLedger {
 public:
  // Gives `keyring`, which must outlive it, the secrets in `directory` that its cache key opens.
  ErasureLedger(std::filesystem::path directory, Keyring& keyring);

  const std::filesystem::path& directory() const { return directory_; }

  // Gives the keyring the secrets that others have written since, and writes those that are newer
  // there.
  Status Sync();

  // `location` tells one store from another.
  std::set<OwnerTag> LoadGarbage(std::string_view location) const;
  // Changes the tags of `before` to those of `after`, and keeps any others.
  Status UpdateGarbage(std::string_view location, const std::set<OwnerTag>& before,
                       const std::set<OwnerTag>& after) const;

  // Whether the store may have tenants that an erasure of all has not reached.
  bool IsErasingAll(std::string_view location) const;
  Status SetErasingAll(std::string_view location, bool on) const;

 private:
  Status Read();
  std::filesystem::path GarbageFile(std::string_view location) const;
  std::vector<std::filesystem::path> GarbageFiles(std::string_view location) const;
  std::filesystem::path ErasingAllFile(std::string_view location) const;

  const std::filesystem::path directory_;
  Keyring& keyring_;
  std::mutex mutex_;
  std::map<Digest, int64_t> saved_generations_;
  std::optional<std::filesystem::file_time_type> read_version_;  // The folder's time of change.
  std::set<std::filesystem::path> duplicates_;  // Records that were moved in beside a namesake.
};

}  // namespace kvkeep
