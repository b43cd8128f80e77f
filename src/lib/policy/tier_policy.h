// One eviction policy for the pool, RAM and the disk. It hears of each request's keys, and of which
// tier holds which; it names each tier's next victim, and says what a full disk should still take.
// docs/internals/eviction.md has the reasoning. Thread-safe, and it calls nothing of its callers'.
//
// A key is 64 uniform bits that stand for a block. Two blocks with one key only confuse the order.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>
#include <string>
#include <string_view>

#include "lib/base/instant.h"
#include "lib/policy/request_history.h"

namespace kvkeep {

inline constexpr size_t kDefaultEvictedKeys = size_t{1} << 17;

// A token this deep costs twice the first to compute, in a model of about 8 billion weights.
inline constexpr int32_t kDoublingDepthTokens = 32768;

class TierPolicy {
 public:
  // It remembers `evicted_keys` keys, or twice as many as the tiers hold if that is more.
  explicit TierPolicy(size_t evicted_keys = kDefaultEvictedKeys) : tree_(evicted_keys) {}

  // The count of keys before a block at which it costs twice the first. Until then, all cost alike.
  void set_doubling_depth(double keys);

  // Requests. Their keys are in the prompt's order.

  // A request asks for these, whether or not a tier has them. They are kept while it is under way.
  void Use(std::span<const uint64_t> keys, KeySpan span, Instant now);
  // The same for a read, unless a look-up has announced it.
  void UseUnannounced(std::span<const uint64_t> keys, Instant now);
  // A request is done with these and all before them. Their wait for the next begins.
  void Renew(std::span<const uint64_t> keys, Instant now, ReplyTraits reply = {});

  // Whether a request is known to have used the key.
  bool Knows(uint64_t key) const;

  // Tiers. These are as in RunTree. A key that is released is no candidate.

  KeyId Hold(CacheTier tier, uint64_t key);
  void Release(CacheTier tier, KeyId id);
  void AddCandidates(CacheTier tier, std::span<const KeyId> ids);
  void RemoveCandidate(CacheTier tier, KeyId id);

  void Expect(KeyId id);

  // There must be a candidate. Those that no request is known to have used go first, oldest first.
  KeyId Victim(CacheTier tier);
  // The disk also has records that are no request's, and blocks from before a restart. So there
  // such a key goes only when it is the least recently used.
  KeyId DiskVictim(KeyId least_recent);

  // Writes.

  // Whether the disk is short of room or of its write rate, so that not every block should go
  // there.
  bool IsDiskShort() const;
  void NoteWrite();
  // A block did not reach the disk, which could not keep up.
  void NoteLostWrite();
  // How many of these keys, from the first, the disk should have. They have just been renewed.
  size_t CountWorthWriting(std::span<const uint64_t> keys);

  // As in ReuseModel.
  std::string Save() const;
  bool Load(std::string_view bytes);

 private:
  // The caller holds the lock.
  void UseLocked(std::span<const uint64_t> keys, KeySpan span, bool is_lookup, Instant now);
  KeyId VictimLocked(CacheTier tier);
  bool IsShort() const;
  bool ActsAsLru() const;
  float CostAt(double depth) const;
  float Worth(uint32_t run);
  float Rank(CacheTier tier, uint32_t run);
  bool CanEvict(CacheTier tier, uint32_t run) const;
  const std::vector<RunQueue::Ranked>& Search(CacheTier tier);
  bool PaysForWrite(uint32_t run);
  float RentOfDisk(int64_t blocks);

  mutable std::mutex mutex_;
  RunTree tree_;
  LruShadow shadow_;
  RequestHistory history_{tree_, shadow_};
  double doubling_depth_ = 0;
  std::array<uint32_t, kCacheTiers> victim_runs_{kNoId, kNoId, kNoId};  // Until a rank changes.
  int64_t full_disk_keys_ = INT64_MAX;  // What it held when it last began to evict.
  bool is_disk_evicting_ = false;
  bool is_disk_shedding_unknown_ = false;
  int32_t requests_since_lost_write_ = INT32_MAX;
};

}  // namespace kvkeep
