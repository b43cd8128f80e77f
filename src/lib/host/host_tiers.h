// A host's RAM, disk and Valkey, for sealed blocks of any size. They serve a Store in this process,
// or through a SocketServer any number of others. A write goes to every tier but a full disk that
// it is not worth, and a read from below leaves a copy in RAM. Thread-safe; a thread of its own
// does the upkeep.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "kvkeep/store.h"
#include "lib/host/owners.h"
#include "lib/host/ram_tier.h"
#include "lib/host/waiting_line.h"
#include "lib/store/eraser.h"
#include "lib/store/learned_state.h"

namespace kvkeep {

// The arena has this much besides the RAM tier, for blocks on their way to or from another.
inline constexpr int64_t kTransitBytes = int64_t{256} << 20;

// Totals since the start, in blocks, over all users.
struct HostStats {
  int64_t lookup_hits = 0;
  int64_t lookup_misses = 0;
  int64_t read_hits = 0;    // Including those that then proved damaged.
  int64_t read_absent = 0;  // No tier had it.
  int64_t read_failed = 0;  // A tier that may have it failed, or there was no room in time.
  int64_t damaged = 0;      // A reader found it so, and it was dropped.
  int64_t writes_taken = 0;
  int64_t written_bytes = 0;   // Of those.
  int64_t writes_present = 0;  // Every tier had it already, or declined it.
  int64_t writes_refused = 0;  // Its owner was erased, or no tier takes its size.
  int64_t writes_failed = 0;   // No tier had room in time.
  int64_t refused_tokens = 0;  // Calls with one that was forged or outdated.
  std::vector<TierStats> tiers;
};

class HostTiers final : public SealedTiers {
 public:
  // A block that is being written: between Reserve and Commit, its writer fills it.
  struct Reservation {
    Arena::Block unfilled;  // Null if there is nothing to fill. Reset it to withdraw the block.
    RamTier::Block filled;  // What RAM has already.
    std::vector<StoreTier*> lacking;
    bool is_declined = false;  // By the disk.
    StoreOutcome outcome = StoreOutcome::kOk;
  };

  // `options.tiers.store_socket` is not used. A daemon's tiers have KeyUse::kAlways.
  static Result<std::unique_ptr<HostTiers>> Open(const StoreOptions& options, KeyUse key_use);

  HostTiers(const StoreOptions& options, TierBackends backends, std::unique_ptr<Arena> arena);
  // Tries once more to finish erasures, and writes out what is queued, at full speed.
  ~HostTiers() override;

  Result<std::optional<OwnerGrant>> Authorize(Credential credential, Deadline deadline) override;
  Result<std::vector<bool>> Contains(std::span<const BlockName> names, Recency recency,
                                     Deadline deadline) override;
  Status Read(std::span<const BlockName> names, Deadline deadline, const Found& found) override;
  Result<std::vector<StoreOutcome>> Write(std::span<const NewBlock> blocks, int64_t quota_bytes,
                                          Deadline deadline, const Sealer& seal) override;
  Status Remove(const BlockName& name, Deadline deadline) override;
  Status Renew(std::span<const BlockName> names, Deadline deadline) override;
  Status Flush() override;
  Result<ErasureReport> Erase(const std::string& owner) override { return EraseOwner(owner); }
  Result<OwnerToken> IssueToken(const std::string& owner, int64_t quota_bytes) override;
  Result<std::vector<TierStats>> GetTierStats() override { return stats().tiers; }

  // Read and Write for a user in another process, who reads and fills the blocks in the arena.
  Status Fetch(std::span<const BlockName> names, Deadline deadline,
               std::span<RamTier::Block> blocks);
  std::vector<Reservation> Reserve(std::span<const NewBlock> blocks, Deadline deadline);
  std::vector<StoreOutcome> Commit(std::vector<Reservation> reservations, int64_t quota_bytes,
                                   Deadline deadline);

  // Of every owner, if none is named. It waits for up to kErasureWait.
  ErasureReport EraseOwner(const std::optional<std::string>& owner);
  // For an engine that has replaced these secrets itself, and then asks until it is done.
  void DeleteBlocksOf(std::span<const OwnerTag> tags);
  bool ErasuresDone();
  // As Engine::FinishErasures, for a daemon that is stopping.
  Status FinishErasures();

  void SetQuota(std::string_view owner, int64_t bytes) { context().keyring.SetQuota(owner, bytes); }

  Owners& owners() { return owners_; }
  const Arena& arena() const { return *arena_; }
  Digest key_id() const { return context().keyring.KeyId(); }
  std::chrono::milliseconds ttl() const { return ttl_; }
  HostStats stats() const;

 private:
  // Since when a tier's queue has been full, with nothing written.
  struct FullQueue {
    int64_t popped = -1;
    Instant since;
  };

  const TierContext& context() const { return secrets_.context(); }
  std::vector<StoreTier*> OpenStoreTiers(TierBackends& backends);
  Instant PolicyTime() const { return Instant(std::chrono::milliseconds(lookups_)); }
  Deadline Soon(Deadline deadline) const;
  bool IsCurrent(std::span<const BlockName> names);

  bool FetchFrom(size_t tier, std::span<const BlockName> names, Deadline deadline,
                 std::span<RamTier::Block> blocks);
  size_t BeginWrite(std::span<const BlockName> names, int64_t block_bytes);
  void WriteDeclined(std::span<const BlockName> names, std::span<const uint64_t> keys);
  bool Keep(RamTier::Block block, const Owners::Current& current);
  std::vector<bool> FindLacking(std::span<const NewBlock> blocks, std::span<const BlockName> names,
                                Deadline deadline, std::span<Reservation> reservations);
  bool QueueForAll(std::span<StoreTier* const> tiers, const RamTier::Block& block,
                   const Owners::Current& current, bool in_ram, const WaitingLine::Place& place,
                   Deadline deadline);
  bool Queue(StoreTier& tier, const RamTier::Block& block, const Owners::Current& current,
             const WaitingLine::Place* place, Deadline deadline);
  bool IsStalled(size_t tier);
  void CountLoad(size_t tier, std::span<const RamTier::Block> blocks, Instant start);

  void Wake();
  void DoUpkeep(const std::stop_token& stop);
  void DropRetired();

  const std::chrono::milliseconds timeout_;
  const std::chrono::milliseconds ttl_;
  const bool has_write_rate_;
  const std::unique_ptr<Arena> arena_;  // Before all that holds its blocks.
  const std::shared_ptr<TierPolicy> policy_ = std::make_shared<TierPolicy>();
  // The policy's clock. A store sees neither replies nor its engines' queues, so seconds tell it no
  // more than this does, and they depend on its own speed.
  std::atomic<int64_t> lookups_ = 0;
  LearnedState learned_;
  RamTier ram_;

  mutable std::mutex stats_mutex_;
  HostStats stats_;  // Its tiers are RAM and then tiers_, with only the figures of loads.

  std::mutex mutex_;  // For the next two, and to queue a block.
  std::vector<std::shared_ptr<const Owner>> retired_;
  bool upkeep_wanted_ = false;
  std::condition_variable_any progress_;  // A writer has done something, or upkeep is wanted.

  TierSecrets secrets_;
  std::deque<StoreTier> owned_;          // After all that their threads use.
  const std::vector<StoreTier*> tiers_;  // The fastest first.
  std::vector<FullQueue> full_queues_;   // [tiers_], under mutex_.
  WaitingLine writers_;
  Owners owners_;
  std::mutex eraser_mutex_;
  Eraser eraser_;
  std::jthread upkeep_;
};

}  // namespace kvkeep
