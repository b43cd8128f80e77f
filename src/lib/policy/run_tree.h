// Every key that a tier holds, and many that none holds any more, as a tree of runs. It keeps the
// books: which run a key is in, and what each tier could evict of each run. Not thread-safe.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "lib/base/id_list.h"
#include "lib/policy/run_queue.h"

namespace kvkeep {

enum class CacheTier : uint8_t { kPool, kRam, kDisk };
inline constexpr size_t kCacheTiers = 3;

// Dense, and good for as long as a tier holds the key or until the next call of Trim.
using KeyId = uint32_t;

class RunTree {
 public:
  // Holds the keys that no request is known to have used, with the oldest as the deepest.
  static constexpr uint32_t kLooseRun = 0;
  // The same, for those that a request under way will name when it ends.
  static constexpr uint32_t kExpectedRun = 1;

  struct Node {
    IdList keys;  // Deepest first.
    int32_t size = 0;
    KeyId parent = kNoId;  // The key before its first, if that is known.
    uint64_t parent_hash = 0;
    std::array<int32_t, kCacheTiers> candidates{};
    std::array<KeyId, kCacheTiers> deepest_candidate{};
    bool is_sample = false;
  };

  // It remembers at least `min_keys` keys that no tier holds.
  explicit RunTree(size_t min_keys);

  Runs& runs() { return runs_; }
  const Runs& runs() const { return runs_; }
  const Node& node(uint32_t run) const { return nodes_[run]; }
  RunQueue& queue(CacheTier tier) { return queues_[static_cast<size_t>(tier)]; }

  KeyId Find(uint64_t hash) const;  // Or kNoId.
  // Appends an id for each. Those that are new are in no run until the caller moves them to one.
  void FindOrAdd(std::span<const uint64_t> hashes, std::vector<KeyId>& ids);

  uint32_t run_of(KeyId id) const { return keys_[id].run; }
  bool is_known(KeyId id) const { return run_of(id) != kNoId && run_of(id) > kExpectedRun; }
  bool is_held(KeyId id) const { return keys_[id].held_by != 0; }
  bool is_held(KeyId id, CacheTier tier) const { return (keys_[id].held_by & Bit(tier)) != 0; }
  uint32_t depth(KeyId id) const { return keys_[id].depth; }
  // The key before a known one, or kNoId.
  KeyId Before(KeyId id) const;
  KeyId ParentOf(uint32_t run) const;

  int64_t held_keys() const { return held_keys_; }
  int64_t held_keys(CacheTier tier) const { return held_in_[static_cast<size_t>(tier)]; }

  // A new run of these keys, which leave theirs. They are distinct, and the first is at `depth`.
  // A run that is left empty stays until it is closed.
  uint32_t OpenRun(const RunTraits& traits, std::span<const KeyId> ids, KeyId parent, size_t depth);
  void CloseRun(uint32_t run);
  void SetParent(uint32_t run, KeyId parent);

  // A tier has a block of this hash. If it has two, the second gets an id of its own.
  KeyId Hold(CacheTier tier, uint64_t hash);
  void Release(CacheTier tier, KeyId id);

  // Of a key that a tier holds. Does nothing if it is known.
  void Expect(KeyId id);

  // Whether a tier may evict a key that it holds.
  void AddCandidate(CacheTier tier, KeyId id);
  void RemoveCandidate(CacheTier tier, KeyId id);
  // Whether the tier has candidates of another run that follow this key.
  bool HasBranches(CacheTier tier, KeyId id) const {
    return keys_[id].branches[static_cast<size_t>(tier)] > 0;
  }

  // Forgets the oldest keys that no tier holds, if there are too many. Returns one run that has
  // lost some, for the caller to close if it is empty, or kNoId once there are few enough.
  uint32_t Trim();

 private:
  struct Key {
    uint64_t hash = 0;
    uint32_t run = kNoId;
    uint32_t depth = 0;
    std::array<int32_t, kCacheTiers> branches{};  // The runs after it that have candidates.
    uint8_t held_by = 0;                          // A bit for each tier.
    uint8_t candidate_in = 0;
    bool is_indexed = false;
  };

  static uint8_t Bit(CacheTier tier) { return 1 << static_cast<int>(tier); }

  KeyId Add(uint64_t hash, bool is_indexed);
  void Forget(KeyId id);
  void Join(KeyId id, uint32_t run, uint32_t depth);
  void Leave(KeyId id);
  void Count(size_t tier, KeyId id);
  void Uncount(size_t tier, KeyId id);

  const size_t min_keys_;
  Runs runs_;
  std::vector<Key> keys_;
  std::vector<IdList::Link> key_links_;
  std::vector<KeyId> free_keys_;
  IdIndex index_;
  std::vector<Node> nodes_;  // [run]
  std::vector<IdList::Link> run_links_;
  IdList to_forget_;  // Every run but those two and the samples, oldest first.
  IdList samples_;
  size_t num_samples_ = 0;
  std::array<RunQueue, kCacheTiers> queues_;
  int64_t held_keys_ = 0;
  std::array<int64_t, kCacheTiers> held_in_{};
  uint32_t loose_depth_ = 0;  // It falls, and wraps round.
};

}  // namespace kvkeep
