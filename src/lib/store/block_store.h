// Where sealed blocks are kept outside the process. A store knows nothing of their content, and the
// caller verifies all that it reads. Thread-safe: several threads read while one writes.
//
// Calls block. A store on a network returns by the deadline whatever its peer does. A store on a
// disk cannot promise that, so it answers Contains, Peek, GetSecret and stats from memory, and
// holds no lock that they need during I/O.
#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "kvkeep/result.h"
#include "lib/base/digest.h"
#include "lib/store/cipher.h"
#include "lib/store/secret_store.h"

namespace kvkeep {

// Names a tenant's current secret. Uniform, like a digest.
using OwnerTag = std::array<uint8_t, 16>;

using WallTime = std::chrono::sys_time<std::chrono::milliseconds>;

inline WallTime WallNow() {
  return std::chrono::floor<std::chrono::milliseconds>(std::chrono::system_clock::now());
}

struct BlockName {
  OwnerTag owner{};
  Digest id{};  // Unique across owners.
};

struct StoredBlock {
  BlockName name;
  WallTime used_at;  // Retention counts from here. Reading does not change it.
  Seal seal{};
  // Its size is a multiple of kBlockAlignmentBytes, and so is its address when it is written.
  std::span<const std::byte> payload;
};

// What every store is opened with.
struct StoreOptions {
  std::chrono::milliseconds ttl{0};  // Blocks used longer ago than this are gone. 0 keeps them.
  std::string numerics_id;           // Of the blocks that will be written; up to 16 characters.
};

struct StoreStats {
  int64_t bytes = 0;            // Payloads stored now; 0 where the store cannot know.
  int64_t evicted_blocks = 0;   // Since it was opened.
  int64_t written_bytes = 0;    // Payloads that were really written, since it was opened.
  int64_t damaged_entries = 0;  // Found and dropped by the store itself, since it was opened.
};

class BlockStore : public SecretStore {
 public:
  // Also marks the blocks as used, for eviction: the first of `names` as the most recent.
  virtual Result<std::vector<bool>> Contains(std::span<const BlockName> names,
                                             Deadline deadline) = 0;

  // The same answer, but it marks nothing.
  virtual Result<std::vector<bool>> Peek(std::span<const BlockName> names, Deadline deadline) = 0;

  // Calls `found(i, block)` for each of `names` that it has, as soon as it has it. The payload
  // lasts only for that call. An absent block is no error.
  virtual Status Read(std::span<const BlockName> names, Deadline deadline,
                      const std::function<void(size_t, const StoredBlock&)>& found) = 0;

  // Stores those of one owner's `blocks` that it lacks, evicting as needed. If `quota_bytes` is
  // positive, the store keeps no more than that of this owner's blocks.
  virtual Status Write(std::span<const StoredBlock> blocks, int64_t quota_bytes,
                       Deadline deadline) = 0;

  // Makes what was written durable. Cheap when there is nothing to do.
  virtual Status Flush() = 0;

  // Drops a block that failed verification, so that it can be written again.
  virtual Status Remove(const BlockName& name, Deadline deadline) = 0;

  // Deletes all of an owner's blocks. After a failure, a second call carries on.
  virtual Status EraseOwner(const OwnerTag& owner, Deadline deadline) = 0;

  // The same, for a store that is quicker with many at once.
  virtual Status EraseOwners(const std::set<OwnerTag>& owners, Deadline deadline) {
    for (const OwnerTag& owner : owners) {
      if (Status erased = EraseOwner(owner, deadline); !erased) return erased;
    }
    return {};
  }

  // The owners that may have blocks here, whether or not they still have a secret. A store that
  // several cache keys share lists only those that wrote under ours. A disk answers from memory.
  virtual Result<std::set<OwnerTag>> ListOwners(Deadline /*deadline*/) {
    return std::set<OwnerTag>();
  }

  // The next two return false if they need a further call, which carries on. Their calls come from
  // one thread.

  // Makes the swaps and erasures that came before its first call as durable as any copy of the
  // blocks, for a store in which they are not so at once.
  virtual Result<bool> PersistErasures(Deadline /*deadline*/) { return true; }

  // Applies the TTL, and each owner's quota unless that is 0, to those of their blocks that were
  // written under other limits.
  virtual Result<bool> EnforceLimits(const std::map<OwnerTag, int64_t>& /*quota_bytes*/,
                                     Deadline /*deadline*/) {
    return true;
  }

  // Deletes blocks that are past the TTL; they are already invisible. Cheap when there are none.
  virtual Status Expire() = 0;

  // The fingerprints, other than ours, with which blocks in the store were written.
  virtual Result<std::vector<std::string>> OtherNumericsIds(Deadline deadline) = 0;

  virtual StoreStats stats() const = 0;
};

}  // namespace kvkeep
