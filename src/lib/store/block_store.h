// Where sealed blocks are kept outside the process. A store knows nothing of their content, and the
// caller verifies all that it reads. Thread-safe: several threads read while one writes.
//
// Calls block. A store on a network returns by the deadline whatever its peer does. A store on a
// disk cannot promise that, so it answers Contains, Peek, GetSecret and stats from memory, and
// holds no lock that they need during I/O.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "kvkeep/result.h"
#include "lib/base/digest.h"
#include "lib/store/cipher.h"

namespace kvkeep {

// Names a tenant's current secret. Uniform, like a digest.
using OwnerTag = std::array<uint8_t, 16>;

using Deadline = std::chrono::steady_clock::time_point;
// What is stored outlives the process, and so cannot be on the steady clock.
using WallTime = std::chrono::sys_time<std::chrono::milliseconds>;

inline WallTime WallNow() {
  return std::chrono::floor<std::chrono::milliseconds>(std::chrono::system_clock::now());
}

inline constexpr size_t kMaxSecretRecordBytes = 128;

// The longest wait for a flush, and for tiers that are closing to write what they have taken.
inline constexpr std::chrono::seconds kMaxFlushTime{30};

// Whether looking for a block counts as using it.
enum class Recency { kRenew, kKeep };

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
struct BlockStoreOptions {
  std::chrono::milliseconds ttl{0};  // Blocks used longer ago than this are gone. 0 keeps them.
  std::string numerics_id;           // Of the blocks that will be written; up to 16 characters.
};

struct BlockStoreStats {
  int64_t bytes = 0;            // Payloads stored now; 0 where the store cannot know.
  int64_t evicted_blocks = 0;   // Since it was opened.
  int64_t written_bytes = 0;    // Payloads that were really written, since it was opened.
  int64_t damaged_entries = 0;  // Found and dropped by the store itself, since it was opened.
};

// A block has come, or gone. It is called on any thread, and must not call the store.
using BlockWatcher = std::function<void(const BlockName& name, WallTime used_at, bool stored)>;

class TierPolicy;

class BlockStore {
 public:
  virtual ~BlockStore() = default;

  // Also marks the blocks as used, for eviction: the first of `names` as the most recent.
  virtual Result<std::vector<bool>> Contains(std::span<const BlockName> names,
                                             Deadline deadline) = 0;

  // The same answer, but it marks nothing.
  virtual Result<std::vector<bool>> Peek(std::span<const BlockName> names, Deadline deadline) = 0;

  // Whether it takes each call of Contains for a request, which is under way until its Renew.
  virtual bool follows_requests() const { return false; }
  // Marks the blocks as Contains does, for a request that is done with them.
  virtual Status Renew(std::span<const BlockName> names, Deadline deadline) {
    const Result<std::vector<bool>> present = Contains(names, deadline);
    return present ? Status() : Fail(present.error());
  }

  // Calls `found(i, block)` for each of `names` that it has, as soon as it has it. The payload
  // lasts only for that call. An absent block is no error.
  virtual Status Read(std::span<const BlockName> names, Deadline deadline,
                      const std::function<void(size_t, const StoredBlock&)>& found) = 0;

  // The same, but each payload goes to the aligned memory that `place(i, bytes)` gives, and stays
  // there. An empty span passes over the block. `place` may wait, and be called in vain.
  virtual Status ReadInto(std::span<const BlockName> names, Deadline deadline,
                          const std::function<std::span<std::byte>(size_t, size_t)>& place,
                          const std::function<void(size_t, const StoredBlock&)>& found) {
    return Read(names, deadline, [&](size_t i, StoredBlock block) {
      const std::span<std::byte> memory = place(i, block.payload.size());
      if (memory.empty()) return;
      std::ranges::copy(std::exchange(block.payload, memory), memory.begin());
      found(i, block);
    });
  }

  // Stores those of one owner's `blocks` that it lacks, evicting as needed. If `quota_bytes` is
  // positive, the store keeps no more than that of this owner's blocks.
  virtual Status Write(std::span<const StoredBlock> blocks, int64_t quota_bytes,
                       Deadline deadline) = 0;

  // Makes what was written durable. Cheap when there is nothing to do.
  virtual Status Flush() = 0;

  // Drops a block that failed verification, so that it can be written again.
  virtual Status Remove(const BlockName& name, Deadline deadline) = 0;

  // Deletes all the blocks of these owners. After a failure, a second call carries on.
  virtual Status EraseOwners(const std::set<OwnerTag>& owners, Deadline deadline) = 0;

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

  virtual BlockStoreStats stats() const = 0;

  // A disk tells the watcher of every block that it has, and then of each change, until another
  // watcher or null takes its place.
  virtual void Watch(const BlockWatcher& /*watcher*/) {}

  // From now on a disk evicts as the policy says, and not the least recently used. Once at most.
  // The policy knows a block by its id's hash, unless it is given the block's own key.
  virtual void EvictBy(const std::shared_ptr<TierPolicy>& /*policy*/) {}
  virtual void SetKeys(std::span<const BlockName> /*names*/, std::span<const Digest> /*keys*/) {}

  // A store also keeps each tenant's sealed secret: a small record, by name, that is durable, is
  // never evicted and never expires.

  // Empty where there is no record.
  virtual Result<std::vector<std::string>> GetSecrets(std::span<const Digest> names,
                                                      Deadline deadline) = 0;

  Result<std::string> GetSecret(const Digest& name, Deadline deadline) {
    return GetSecrets({&name, 1}, deadline).map([](const auto& records) {
      return records.front();
    });
  }

  // Every record, if the store can list them without I/O, and otherwise none.
  virtual std::map<Digest, std::string> SecretsInMemory() const = 0;

  // Every record, or nothing if that takes a further call. Each call carries on from the last, and
  // they come from one thread.
  virtual Result<std::optional<std::map<Digest, std::string>>> ListSecrets(Deadline /*deadline*/) {
    return SecretsInMemory();
  }

  // Atomically stores `desired` if the record is now `expected` (empty for none), and returns
  // whether it did. The old record is overwritten, not merely superseded.
  virtual Result<bool> SwapSecret(const Digest& name, std::string_view expected,
                                  std::string_view desired, Deadline deadline) = 0;
};

}  // namespace kvkeep
