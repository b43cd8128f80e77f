// The way of blocks into and out of HostTiers.
#include <algorithm>
#include <utility>

#include "kvkeep/layout.h"
#include "lib/host/host_tiers.h"

namespace kvkeep {
namespace {

// A tier that writes nothing for as long as the largest value may take is not waited for.
constexpr std::chrono::seconds kStallTime = TransferTimeout(kMaxStoreValueBytes);

bool AnyBlock(std::span<const RamTier::Block> blocks) {
  return std::ranges::any_of(blocks, [](const RamTier::Block& block) { return block != nullptr; });
}

// What a disk keeps for its own records is well within this.
bool CanHold(const StoreTier& tier, int64_t bytes) {
  constexpr int64_t kSlackBytes = int64_t{128} << 10;
  const int64_t capacity = tier.capacity_bytes;
  return capacity == 0 || bytes <= capacity - capacity / 32 - kSlackBytes;
}

bool IsStaged(StoreTier& tier, const BlockName& name) {
  return tier.link.staging().Find(name.id) != nullptr;
}

std::vector<uint64_t> PolicyKeys(std::span<const BlockName> names) {
  std::vector<uint64_t> keys;
  keys.reserve(names.size());
  for (const BlockName& name : names) keys.push_back(DigestHash()(name.id));
  return keys;
}

bool IsPayloadSize(int64_t bytes) {
  return bytes > 0 && bytes <= kMaxStoreValueBytes && bytes % kBlockAlignmentBytes == 0;
}

}  // namespace

bool HostTiers::IsCurrent(std::span<const BlockName> names) {
  const auto same_owner = [&](const BlockName& name) { return name.owner == names[0].owner; };
  return !names.empty() && std::ranges::all_of(names, same_owner) && owners_.Find(names[0].owner);
}

Result<std::vector<bool>> HostTiers::Contains(std::span<const BlockName> names, Recency recency,
                                              Deadline deadline) {
  std::vector<bool> present(names.size());
  if (IsCurrent(names)) {
    if (recency == Recency::kRenew) {
      ++lookups_;
      policy_->Use(PolicyKeys(names), KeySpan::kPart, PolicyTime());
    }
    present = ram_.Contains(names, recency);
    const bool all_in_ram = std::find(present.begin(), present.end(), false) == present.end();
    // Each tier hears of all of them, or it would evict what is most used above it.
    for (StoreTier* tier : tiers_) {
      if (!all_in_ram) {
        const std::vector<bool> stored = tier->reader.Contains(names, Soon(deadline), recency);
        for (size_t i = 0; i < names.size(); ++i) present[i] = present[i] || stored[i];
      }
      if (recency == Recency::kRenew && (all_in_ram || IsStaged(*tier, names.back()))) {
        tier->writer.RenewWhenWritten(names);
      }
    }
  }
  const int64_t hits = std::count(present.begin(), present.end(), true);
  const std::scoped_lock lock(stats_mutex_);
  stats_.lookup_hits += hits;
  stats_.lookup_misses += std::ssize(names) - hits;
  return present;
}

Status HostTiers::Read(std::span<const BlockName> names, Deadline deadline, const Found& found) {
  std::vector<RamTier::Block> blocks(names.size());
  Status status = Fetch(names, deadline, blocks);
  for (size_t i = 0; i < blocks.size(); ++i) {
    if (blocks[i]) found(i, *blocks[i]);
  }
  return status;
}

Status HostTiers::Fetch(std::span<const BlockName> names, Deadline deadline,
                        std::span<RamTier::Block> blocks) {
  const auto missing = [&] { return std::ranges::count(blocks, nullptr); };
  bool complete = true;
  if (IsCurrent(names)) {
    const Instant start = context().now();
    policy_->UseUnannounced(PolicyKeys(names), PolicyTime());
    std::ranges::move(ram_.Find(names), blocks.begin());
    CountLoad(0, blocks, start);
    for (size_t tier = 0; tier < tiers_.size() && missing() > 0; ++tier) {
      complete = FetchFrom(tier, names, deadline, blocks) && complete;
    }
  }
  const std::scoped_lock lock(stats_mutex_);
  stats_.read_hits += std::ssize(names) - missing();
  (complete ? stats_.read_absent : stats_.read_failed) += missing();
  if (complete || missing() == 0) return {};
  return Fail(ErrorCode::kUnavailable, "a tier has failed, or is too busy");
}

// Fills in those of `blocks` that are null, as far as it can. False if the tier may have had more.
bool HostTiers::FetchFrom(size_t tier, std::span<const BlockName> names, Deadline deadline,
                          std::span<RamTier::Block> blocks) {
  const Instant start = context().now();
  std::vector<size_t> missing;
  std::vector<RamTier::Block> fetched;  // [missing]
  std::vector<size_t> unstaged;         // Indices of those two.
  std::vector<BlockName> asked;         // [unstaged]
  for (size_t i = 0; i < names.size(); ++i) {
    if (blocks[i]) continue;
    // Staging first: a block that is written in between is then seen in the store.
    const auto staged = tiers_[tier]->link.staging().Find(names[i].id);
    if (!staged) {
      unstaged.push_back(missing.size());
      asked.push_back(names[i]);
    }
    missing.push_back(i);
    fetched.push_back(staged ? staged->sealed : nullptr);
  }
  std::vector<Arena::Block> rooms(asked.size());
  bool had_room = true;
  bool holds_blocks = AnyBlock(blocks) || AnyBlock(fetched);
  const auto place = [&](size_t i, size_t bytes) -> std::span<std::byte> {
    if (!IsPayloadSize(static_cast<int64_t>(bytes))) return {};
    rooms[i] = ram_.Allocate(static_cast<int64_t>(bytes), deadline, holds_blocks);
    holds_blocks = holds_blocks || rooms[i] != nullptr;
    had_room = had_room && rooms[i] != nullptr;
    return rooms[i] ? arena_->Writable(*rooms[i]) : std::span<std::byte>();
  };
  const bool answered =
      tiers_[tier]->reader.ReadInto(asked, deadline, place, [&](size_t i, const StoredBlock& read) {
        *rooms[i] = read;
        fetched[unstaged[i]] = rooms[i];
      });
  CountLoad(tier + 1, fetched, start);
  const std::optional<Owners::Current> current = owners_.Find(names.front().owner);
  for (size_t i = 0; current && i < missing.size(); ++i) {
    if (fetched[i]) Keep(blocks[missing[i]] = std::move(fetched[i]), *current);
  }
  return answered && had_room;
}

// Returns how many of the blocks, from the first, the disk should have.
size_t HostTiers::BeginWrite(std::span<const BlockName> names, int64_t block_bytes) {
  // A store is not told how many tokens a value has. This is what one takes in an 8B model.
  constexpr double kTokenBytes = 128 << 10;
  policy_->set_doubling_depth(kDoublingDepthTokens * kTokenBytes /
                              static_cast<double>(std::max<int64_t>(block_bytes, 1)));
  const std::vector<uint64_t> keys = PolicyKeys(names);
  policy_->Renew(keys, PolicyTime());
  return policy_->CountWorthWriting(keys);
}

// A conversation that has come back may be worth what the disk declined of it. Its engine need not
// offer that again, and the rest is of no use without it.
void HostTiers::WriteDeclined(std::span<const BlockName> names, std::span<const uint64_t> keys) {
  if (ram_.capacity_bytes() == 0 || tiers_.empty() || !tiers_.front()->is_local()) return;
  StoreTier& disk = *tiers_.front();
  for (const BlockName& name : names.first(policy_->CountWorthWriting(keys))) {
    const std::optional<RamTier::Declined> declined = ram_.TakeDeclined(name);
    if (!declined || disk.reader.Contains({&name, 1}, Deadline::max(), Recency::kKeep).front()) {
      continue;
    }
    const auto current = owners_.Find(name.owner, declined->quota_bytes);
    if (!current) return;
    if (Queue(disk, declined->block, *current, /*place=*/nullptr, Deadline::min())) continue;
    ram_.MarkDeclined(name, declined->quota_bytes);  // For the next renewal.
    return;
  }
}

bool HostTiers::Keep(RamTier::Block block, const Owners::Current& current) {
  const BlockName name = block->name;
  const bool kept = ram_.Put(std::move(block), current.quota_bytes);
  // An erasure that has been through RAM meanwhile would have missed it.
  if (current.owner && current.owner->retired()) ram_.Remove(name);
  return kept;
}

// `blocks` are those that the tier was asked for, and null where it had none.
void HostTiers::CountLoad(size_t tier, std::span<const RamTier::Block> blocks, Instant start) {
  const Seconds time = context().now() - start;
  const std::scoped_lock lock(stats_mutex_);
  TierStats& stats = stats_.tiers[tier];
  for (const RamTier::Block& block : blocks) {
    ++(block ? stats.hit_blocks : stats.missed_blocks);
    stats.hit_bytes += block ? std::ssize(block->payload) : 0;
  }
  ++stats.loads;
  stats.load_seconds += time.count();
}

Result<std::vector<StoreOutcome>> HostTiers::Write(std::span<const NewBlock> blocks,
                                                   int64_t quota_bytes, Deadline deadline,
                                                   const Sealer& seal) {
  std::vector<Reservation> reservations = Reserve(blocks, deadline);
  for (size_t i = 0; i < reservations.size(); ++i) {
    Arena::Block& block = reservations[i].unfilled;
    if (!block) continue;
    if (const std::optional<Seal> sealed = seal(i, arena_->Writable(*block))) {
      block->seal = *sealed;
    } else {
      block.reset();
    }
  }
  return Commit(std::move(reservations), quota_bytes, deadline);
}

// Notes the tiers below RAM that should get each block. Returns whether any has it.
std::vector<bool> HostTiers::FindLacking(std::span<const NewBlock> blocks,
                                         std::span<const BlockName> names, Deadline deadline,
                                         std::span<Reservation> reservations) {
  std::vector<bool> stored(blocks.size());
  const size_t worth_writing = BeginWrite(names, blocks.front().bytes);
  for (StoreTier* tier : tiers_) {
    const std::vector<bool> present = tier->reader.Contains(names, Soon(deadline), Recency::kRenew);
    for (size_t i = 0; i < blocks.size(); ++i) {
      stored[i] = stored[i] || present[i];
      if (present[i] || !CanHold(*tier, blocks[i].bytes)) continue;
      if (tier->is_local() && i >= worth_writing) {
        reservations[i].is_declined = true;
      } else {
        reservations[i].lacking.push_back(tier);
      }
    }
  }
  return stored;
}

std::vector<HostTiers::Reservation> HostTiers::Reserve(std::span<const NewBlock> blocks,
                                                       Deadline deadline) {
  std::vector<BlockName> names(blocks.size());
  std::ranges::transform(blocks, names.begin(), &NewBlock::name);
  if (!IsCurrent(names)) return {blocks.size(), {.outcome = StoreOutcome::kRefused}};
  std::vector<Reservation> reservations(blocks.size());
  const std::vector<bool> stored = FindLacking(blocks, names, deadline, reservations);
  std::vector<RamTier::Block> in_ram = ram_.Find(names);
  bool holds_blocks = AnyBlock(in_ram);
  for (size_t i = 0; i < blocks.size(); ++i) {
    Reservation& reservation = reservations[i];
    const auto& [name, used_at, bytes] = blocks[i];
    reservation.filled = std::move(in_ram[i]);
    if (reservation.filled || (stored[i] && reservation.lacking.empty())) continue;
    // With no other tier for it, it is as if the disk had taken it and evicted it at once.
    if (reservation.is_declined && reservation.lacking.empty() && bytes > ram_.capacity_bytes())
      continue;
    if (!IsPayloadSize(bytes) || (reservation.lacking.empty() && bytes > ram_.capacity_bytes())) {
      reservation.outcome = StoreOutcome::kRefused;
      continue;
    }
    if (!stored[i]) reservation.outcome = StoreOutcome::kUnavailable;  // Until a tier takes it.
    reservation.unfilled = ram_.Allocate(bytes, deadline, holds_blocks);
    if (!reservation.unfilled) continue;
    holds_blocks = true;
    reservation.unfilled->name = name;
    reservation.unfilled->used_at = used_at;
  }
  return reservations;
}

std::vector<StoreOutcome> HostTiers::Commit(std::vector<Reservation> reservations,
                                            int64_t quota_bytes, Deadline deadline) {
  std::vector<StoreOutcome> outcomes;
  int64_t taken = 0;
  int64_t taken_bytes = 0;
  const int64_t declined = std::ranges::count(reservations, true, &Reservation::is_declined);
  // For the whole batch, or a large value could get in between each two of its blocks.
  const WaitingLine::Place place(writers_, deadline);
  for (auto& [unfilled, filled, lacking, is_declined, outcome] : reservations) {
    const bool is_new = unfilled != nullptr;
    const RamTier::Block block = is_new ? std::move(unfilled) : std::move(filled);
    const auto current = block ? owners_.Find(block->name.owner, quota_bytes) : std::nullopt;
    if (block && !current) outcome = StoreOutcome::kRefused;
    if (current) {
      const bool in_ram = !is_new || Keep(block, *current);
      if (is_declined) ram_.MarkDeclined(block->name, quota_bytes);
      const bool is_queued = QueueForAll(lacking, block, *current, in_ram, place, deadline);
      if (is_queued || (is_new && in_ram)) {
        outcome = StoreOutcome::kOk;
        ++taken;
        taken_bytes += std::ssize(block->payload);
      }
    }
    outcomes.push_back(outcome);
  }
  const std::scoped_lock lock(stats_mutex_);
  if (declined > 0) stats_.tiers[1].declined_blocks += declined;
  stats_.writes_taken += taken;
  stats_.written_bytes += taken_bytes;
  stats_.writes_present += std::ranges::count(outcomes, StoreOutcome::kOk) - taken;
  stats_.writes_refused += std::ranges::count(outcomes, StoreOutcome::kRefused);
  stats_.writes_failed += std::ranges::count(outcomes, StoreOutcome::kUnavailable);
  return outcomes;
}

// Returns whether any of the tiers took it.
bool HostTiers::QueueForAll(std::span<StoreTier* const> tiers, const RamTier::Block& block,
                            const Owners::Current& current, bool in_ram,
                            const WaitingLine::Place& place, Deadline deadline) {
  bool is_queued = false;
  for (StoreTier* tier : tiers) {
    // A limit on the disk's wear is no reason to hold up the tiers beside it.
    const bool waits = !(has_write_rate_ && tier->is_local() && (in_ram || tiers.size() > 1));
    is_queued = Queue(*tier, block, current, waits ? &place : nullptr, deadline) || is_queued;
  }
  return is_queued;
}

// A writer with a `place` waits for a slow tier, since a prompt is of no use past a hole.
bool HostTiers::Queue(StoreTier& tier, const RamTier::Block& block, const Owners::Current& current,
                      const WaitingLine::Place* place, Deadline deadline) {
  const size_t index = std::ranges::find(tiers_, &tier) - tiers_.begin();
  for (;;) {
    if (place != nullptr) place->AwaitTurn();
    std::unique_lock lock(mutex_);
    if (tier.writer.CanWrite(block->payload.size())) {
      tier.writer.WriteSealed(current.owner, block, current.quota_bytes);
      return true;
    }
    if (place == nullptr || tier.writer.failing() || IsStalled(index) ||
        context().now() >= deadline) {
      break;
    }
    progress_.wait_until(lock, deadline);
  }
  if (tier.is_local()) policy_->NoteLostWrite();
  const std::scoped_lock stats_lock(stats_mutex_);
  ++stats_.tiers[index + 1].unwritten_blocks;
  return false;
}

// For a writer that has found no room. A disk that hangs reports no fault, and every batch of every
// call would otherwise wait for it until its deadline.
bool HostTiers::IsStalled(size_t tier) {
  const Staging& staging = tiers_[tier]->link.staging();
  if (staging.size() == 0) return false;
  const Instant now = context().now();
  const int64_t popped = staging.popped();
  FullQueue& full = full_queues_[tier];
  if (full.popped != popped) full = {popped, now};
  return now - full.since >= kStallTime;
}

Status HostTiers::Renew(std::span<const BlockName> names, Deadline deadline) {
  if (!IsCurrent(names)) return {};
  const std::vector<uint64_t> keys = PolicyKeys(names);
  policy_->Renew(keys, PolicyTime());
  WriteDeclined(names, keys);
  ram_.Contains(names, Recency::kRenew);
  for (StoreTier* tier : tiers_) {
    if (IsStaged(*tier, names.back())) {
      tier->writer.RenewWhenWritten(names);
    } else {
      tier->reader.Contains(names, Soon(deadline), Recency::kRenew);
    }
  }
  return {};
}

// From RAM, and from the tier that RAM's copy may have come from. One below that may be whole.
Status HostTiers::Remove(const BlockName& name, Deadline deadline) {
  ram_.Remove(name);
  Status status;
  for (StoreTier* tier : tiers_) {
    if (!tier->reader.Contains({&name, 1}, Soon(deadline), Recency::kKeep).front()) continue;
    tier->link.ReportError("a value failed verification, and was dropped");
    status = tier->link.store().Remove(name, deadline);
    break;
  }
  const std::scoped_lock lock(stats_mutex_);
  ++stats_.damaged;
  return status;
}

}  // namespace kvkeep
