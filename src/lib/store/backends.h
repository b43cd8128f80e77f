// The stores that an engine's tiers stand on, and how their I/O is run. A simulation makes its own.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "kvkeep/result.h"
#include "kvkeep/tiers.h"
#include "lib/base/instant.h"
#include "lib/store/block_store.h"
#include "lib/store/keyring.h"
#include "lib/store/ram_store.h"
#include "lib/store/stored_constants.h"
#include "lib/store/task_queue.h"

namespace kvkeep {

// Any longer, and adding a time to the clock could overflow.
inline constexpr std::chrono::milliseconds kMaxDuration = std::chrono::years(10);

struct StoreBackend {
  std::string name;
  Keyring::Reach reach = Keyring::Reach::kLocal;
  std::unique_ptr<BlockStore> store;
  int64_t write_bytes_per_second = 0;                // 0 is no limit.
  int64_t capacity_bytes = 0;                        // 0 is unknown.
  std::string location;                              // Tells this store from others.
  std::shared_ptr<const StoredConstants> constants;  // Null unless the blocks depend on some.
  int64_t block_header_bytes = 0;             // What a block takes of a quota, besides its payload.
  int64_t staging_bytes = int64_t{32} << 20;  // The most that waits to be written.
};

struct TierBackends {
  std::unique_ptr<RamStore> ram;
  std::vector<StoreBackend> stores;  // The fastest first.
  Digest cache_key{};
  std::filesystem::path ledger_directory;  // Empty is no ledger.
  std::filesystem::path state_directory;   // Empty keeps nothing of what eviction learns.
  std::vector<std::string> notices;        // For the operator, from opening these.
  // Large enough to keep a disk busy, and small enough that little is left to decrypt when it is
  // done.
  int64_t read_batch_bytes = int64_t{1280} << 10;
  std::function<std::unique_ptr<TaskQueue>(Lane)> make_queue = MakeThreadQueue;
  std::function<Instant()> now = std::chrono::steady_clock::now;
};

// Whether any tier is outside the process.
inline bool HasStore(const TierOptions& options) {
  return !options.disk_directory.empty() || !options.remote_url.empty() ||
         !options.store_socket.empty();
}

// When a cache key is made if there is none. A daemon's users rely on its key whatever its tiers.
enum class KeyUse { kForStores, kAlways };

Result<TierBackends> OpenBackends(const TierOptions& options,
                                  const BlockStoreOptions& store_options,
                                  const std::vector<int64_t>& size_class_bytes,
                                  KeyUse key_use = KeyUse::kForStores);

}  // namespace kvkeep
