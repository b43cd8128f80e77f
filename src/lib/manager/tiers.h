// Everything below the pool: says where a block is, and takes blocks down. RAM gets what the pool
// evicts, and slow tiers get full blocks soon after they are computed. For the manager's owner;
// the keyring, and a slow tier's link and reader, are thread-safe.
#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "lib/manager/options.h"
#include "lib/manager/sequence_group.h"
#include "lib/store/store_tier.h"

namespace kvkeep {

// The pool's blocks that one tier still lacks, in the order in which they will be written. It holds
// no leases, so a slow tier never keeps memory from a request.
class WriteBehind {
 public:
  // A rate of 0 is no limit. Up to one second's worth may be written at once.
  WriteBehind(TierWriter& writer, const BlockPool& pool, const Pages& pages,
              int64_t bytes_per_second);

  // The block has a key.
  void Add(BlockId id, std::shared_ptr<const Owner> owner);

  // The block is about to lose its key. An evicted one jumps the queue, as this is its last chance.
  void Remove(BlockId id, bool evicted);

  // Hands the writer as much as it and the rate allow. Returns whether that was anything.
  bool Pump(Instant now);

  void LiftRateLimit() { rate_ = WriteRate(); }

  int64_t size() const { return std::ssize(queue_); }
  int64_t lost_blocks() const { return lost_blocks_; }

 private:
  struct Entry {
    BlockId id;
    std::shared_ptr<const Owner> owner;
  };

  bool HasRoomFor(const Entry& entry) const;
  void Write(const Entry& entry, std::span<const std::byte> page);
  bool WriteSome();  // From the front of the queue. Returns whether there were any.

  TierWriter& writer_;
  const BlockPool& pool_;
  const Pages& pages_;
  WriteRate rate_;
  std::list<Entry> queue_;
  std::unordered_map<BlockId, std::list<Entry>::iterator> entries_;
  int64_t lost_blocks_ = 0;
};

// A tier whose blocks take I/O to reach: disk or remote.
struct SlowTier : StoreTier {
  SlowTier(StoreBackend& backend, const TierBackends& backends, const TierContext& context,
           const BlockPool& pool, const Pages& pages);

  // A tier that is not local is asked once, by the look-up.
  bool Has(const TierState& state, const BlockKey& key, Recency recency = Recency::kRenew);

  WriteBehind write_behind;
  TierStats stats;  // Only the figures of loads, and of declined blocks.
  const int64_t block_header_bytes;
  bool is_short = false;  // As TierPolicy::IsDiskShort, when the last request came.
  // The pace of the last load that was slow enough to matter, and until when it is believed.
  double seconds_per_byte = 0;
  Instant pace_known_until;
};

// The fastest tier that has a block.
struct BlockSource {
  static constexpr int32_t kPool = 0;
  static constexpr int32_t kRam = 1;

  std::string_view name() const;

  int32_t level = kPool;     // Each slow tier has one of its own, above kRam.
  SlowTier* tier = nullptr;  // With those.
};

class Tiers {
 public:
  // Takes the stores out of `backends`, and borrows the cache and its pages. `wake` and `on_retire`
  // are called from any thread.
  Tiers(const KvManagerOptions& options, TierBackends& backends, KvCache& cache, const Pages& pages,
        std::function<void()> wake, Keyring::RetireListener on_retire);
  Tiers(const Tiers&) = delete;
  Tiers& operator=(const Tiers&) = delete;
  ~Tiers() { cache_.pool().set_listener(nullptr); }

  bool empty() const { return !ram_ && slow_.empty(); }
  RamStore* ram() const { return ram_.get(); }  // May be null.
  TierStats& ram_stats() { return ram_stats_; }
  const std::vector<SlowTier*>& slow() const { return slow_; }  // The fastest first.
  SlowTier* disk() const { return !slow_.empty() && slow_[0]->is_local() ? slow_[0] : nullptr; }
  const TierContext& context() const { return secrets_.context(); }
  Keyring& keyring() const { return context().keyring; }
  std::chrono::milliseconds timeout() const { return timeout_; }

  // Looks in the pool, in RAM, and then in `among`.
  std::optional<BlockSource> Locate(const BlockKey& key, const TierState& state,
                                    std::span<SlowTier* const> among, Recency recency) const;

  // Queues a block of the pool for each slow tier that lacks it, unless that is short. `index` is
  // its place in its sequence.
  void QueueWrite(TierState& state, const BlockKey& key, int32_t index);
  // The same for one tier, short or not.
  void QueueWriteTo(SlowTier& tier, TierState& state, const BlockKey& key, int32_t index);
  // The same for every layer group's blocks of `chain_keys`, the first of which is at `index`.
  void QueueWrites(TierState& state, std::span<const Digest> chain_keys, int32_t index);

  // Tells local tiers that the group's blocks are in use, though they may never be read, and that
  // its head matters more than its tail. The remote tier hears that from the look-up.
  void Touch(const SequenceGroup& group);

  // Expires RAM's blocks that were last used before `cutoff`, and keeps the writers busy.
  void Poll(Instant now, Instant cutoff);
  Instant NextDeadline(Instant now) const;

  // Waits until every queued block is written, or half a minute has passed.
  void FlushAtExit();

  std::vector<TierStats> stats() const;

 private:
  void OnUnpublish(BlockId id, RemovalCause cause);

  const std::chrono::milliseconds timeout_;
  KvCache& cache_;
  const Pages& pages_;
  TierSecrets secrets_;
  const std::unique_ptr<RamStore> ram_;
  TierStats ram_stats_{.name = "ram"};
  std::deque<SlowTier> owned_;  // After all that their threads use.
  std::vector<SlowTier*> slow_;
  Instant next_upkeep_;
};

}  // namespace kvkeep
