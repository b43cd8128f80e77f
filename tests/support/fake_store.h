// A block store in a map. Its content outlives it, as a disk's or a server's does, and a test may
// change that or make it fail at any time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "lib/store/block_store.h"

namespace kvkeep {

struct FakeStorage {
  struct Entry {
    OwnerTag owner;
    WallTime used_at;
    Seal seal;
    std::vector<std::byte> payload;
    std::string numerics_id;
    int64_t serial;  // In the order of writing.
  };

  // Unlike a change to `blocks`, it tells the watcher.
  void RemoveIf(const std::function<bool(const Entry&)>& condition);

  std::map<Digest, Entry> blocks;
  std::map<Digest, std::string> secrets;
  BlockWatcher watcher;

  // With a limit it evicts as a disk does, by the policy or else the oldest, and a test must leave
  // `blocks` alone.
  size_t max_blocks = SIZE_MAX;
  bool follows_requests = false;

  bool down = false;                // Every call fails.
  bool full = false;                // Writes of blocks fail.
  bool reads_find_nothing = false;  // Though Contains says that the blocks are there.
  bool erasure_fails = false;
  bool swaps_go_unanswered = false;  // They are made, and then fail.
  bool still_persisting = false;     // Erasures do not become durable.
  int64_t blocks_offered = 0;        // To Write, whether or not the store had them.
  int64_t blocks_read = 0;
  int64_t blocks_asked = 0;
  int64_t blocks_touched = 0;  // Those of them that were asked about as a use.
  int64_t blocks_renewed = 0;
};

std::unique_ptr<BlockStore> OpenFakeStore(std::shared_ptr<FakeStorage> storage,
                                          std::string numerics_id = "fake");

}  // namespace kvkeep
