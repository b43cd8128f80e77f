#include "lib/manager/tiers.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "lib/cache/block_keys.h"

namespace kvkeep {
namespace {

// Blocks are read several at a time, so that a device copies the next while this one is staged.
constexpr size_t kReadAheadBlocks = 32;

}  // namespace

WriteBehind::WriteBehind(TierWriter& writer, const BlockPool& pool, const Pages& pages,
                         int64_t bytes_per_second)
    : writer_(writer), pool_(pool), pages_(pages), rate_(bytes_per_second) {}

void WriteBehind::Add(BlockId id, std::shared_ptr<const Owner> owner) {
  if (!entries_.contains(id)) entries_[id] = queue_.insert(queue_.end(), {id, std::move(owner)});
}

void WriteBehind::Remove(BlockId id, bool evicted) {
  const auto entry = entries_.extract(id);
  if (!entry) return;
  const auto write = [&](std::span<const std::byte> page) { Write(*entry.mapped(), page); };
  if (evicted && !(HasRoomFor(*entry.mapped()) && pages_.Read(pool_.place(id), write)))
    ++lost_blocks_;
  queue_.erase(entry.mapped());
}

bool WriteBehind::Pump(Instant now) {
  rate_.Refill(now);
  bool wrote = false;
  while (WriteSome()) wrote = true;
  return wrote;
}

bool WriteBehind::HasRoomFor(const Entry& entry) const {
  return rate_.allows() && writer_.CanWrite(pool_.bytes(entry.id));
}

void WriteBehind::Write(const Entry& entry, std::span<const std::byte> page) {
  rate_.Spend(std::ssize(page));
  writer_.Write(entry.owner, pool_.key(entry.id), pool_.used_at(entry.id), page);
}

bool WriteBehind::WriteSome() {
  if (queue_.empty() || !HasRoomFor(queue_.front())) return false;
  std::vector<BlockPlace> places;
  for (const Entry& entry : queue_) {
    if (places.size() == kReadAheadBlocks) break;
    places.push_back(pool_.place(entry.id));
  }
  const size_t before = queue_.size();
  pages_.ReadEach(places, [&](std::span<const std::byte> page) {
    Write(queue_.front(), page);
    Remove(queue_.front().id, /*evicted=*/false);
    return !queue_.empty() && HasRoomFor(queue_.front());
  });
  return queue_.size() < before;
}

SlowTier::SlowTier(StoreBackend& backend, const TierBackends& backends, const TierContext& context,
                   const BlockPool& pool, const Pages& pages)
    : StoreTier(backend, backends, context),
      write_behind(writer, pool, pages, backend.write_bytes_per_second),
      block_header_bytes(backend.block_header_bytes) {}

bool SlowTier::Has(const TierState& state, const BlockKey& key, Recency recency) {
  if (!is_local()) return state.remote_keys.contains(key);
  return reader.Contains(*state.owner, {&key, 1}, Deadline::max(), recency).front();
}

std::string_view BlockSource::name() const {
  if (tier != nullptr) return tier->link.name();
  return level == kRam ? "ram" : "pool";
}

Tiers::Tiers(const KvManagerOptions& options, TierBackends& backends, KvCache& cache,
             const Pages& pages, std::function<void()> wake, Keyring::RetireListener on_retire)
    : timeout_(options.tiers.timeout),
      cache_(cache),
      pages_(pages),
      secrets_(backends, {.quota_bytes = options.cache_quota_bytes,
                          .wake = std::move(wake),
                          .notify = options.on_notice,
                          .on_retire = std::move(on_retire),
                          .has_ttl = options.cache_ttl.count() > 0}),
      ram_(std::move(backends.ram)) {
  for (StoreBackend& backend : backends.stores) {
    // A checkpoint may be evicted right after the blocks before it were staged.
    backend.staging_bytes += cache.layout().StateBytes();
    slow_.push_back(&owned_.emplace_back(backend, backends, context(), cache.pool(), pages));
  }
  cache.pool().set_listener(std::bind_front(&Tiers::OnUnpublish, this));
  for (BlockPool* pool : {&cache.pool(), ram_ ? &ram_->pool() : nullptr}) {
    if (pool == nullptr) continue;
    pool->set_retention_limit(std::llround(options.max_retained_share * pool->capacity_bytes()));
  }
}

std::optional<BlockSource> Tiers::Locate(const BlockKey& key, const TierState& state,
                                         std::span<SlowTier* const> among, Recency recency) const {
  if (cache_.pool().Find(key)) return BlockSource{BlockSource::kPool};
  if (ram_ && ram_->pool().Find(key)) return BlockSource{BlockSource::kRam};
  for (int32_t i = 0; i < std::ssize(among); ++i) {
    if (among[i]->Has(state, key, recency)) return BlockSource{BlockSource::kRam + 1 + i, among[i]};
  }
  return std::nullopt;
}

void Tiers::QueueWrite(TierState& state, const BlockKey& key, int32_t index) {
  for (SlowTier* tier : slow_) {
    if (tier->is_short) {
      state.awaits_disk = true;
    } else {
      QueueWriteTo(*tier, state, key, index);
    }
  }
}

void Tiers::QueueWriteTo(SlowTier& tier, TierState& state, const BlockKey& key, int32_t index) {
  const std::optional<BlockId> id = cache_.pool().Find(key);
  if (!id || cache_.pool().is_rolling(*id) || state.unconfirmed_period) return;
  const Layout& layout = cache_.layout();
  const int64_t quota_bytes = state.owner->cache_owner().quota_bytes;
  // A block past the quota would evict one before it, without which it is of no use.
  const int64_t row_bytes =
      layout.RowBytes() + std::ssize(layout.groups()) * tier.block_header_bytes;
  const int64_t prefix_bytes = (index + 1) * row_bytes + layout.StateBytes() +
                               std::ssize(layout.state_groups()) * tier.block_header_bytes;
  if ((quota_bytes > 0 && prefix_bytes > quota_bytes) || tier.Has(state, key)) return;
  if (!tier.is_local()) state.remote_keys.insert(key);
  tier.write_behind.Add(*id, state.owner);
}

void Tiers::QueueWrites(TierState& state, std::span<const Digest> chain_keys, int32_t index) {
  if (slow_.empty()) return;
  for (const Digest& chain_key : chain_keys) {
    for (int32_t group = 0; group < cache_.layout().num_groups(); ++group) {
      QueueWrite(state, GroupKey(chain_key, group), index);
    }
    ++index;
  }
}

void Tiers::Touch(const SequenceGroup& group) {
  for (SlowTier* tier : slow_) {
    if (!tier->is_local()) continue;
    tier->reader.Contains(*group.tier_state().owner, group.sequence().BlockKeys(), Deadline::max());
  }
}

void Tiers::Poll(Instant now, Instant cutoff) {
  if (ram_) ram_->Trim(now, cutoff);
  for (SlowTier* tier : slow_) tier->write_behind.Pump(now);
  if (now < next_upkeep_) return;
  next_upkeep_ = now + kUpkeepInterval;
  for (SlowTier* tier : slow_) tier->writer.RequestUpkeep();
}

Instant Tiers::NextDeadline(Instant now) const {
  const bool backlog =
      std::ranges::any_of(slow_, [](SlowTier* tier) { return tier->write_behind.size() > 0; });
  return backlog ? std::min(next_upkeep_, now + kBacklogInterval) : next_upkeep_;
}

void Tiers::FlushAtExit() {
  const Instant give_up_at = context().now() + kMaxFlushTime;
  for (SlowTier* tier : slow_) {
    tier->write_behind.LiftRateLimit();
    do {
      tier->writer.Drain();
    } while (context().now() < give_up_at && tier->write_behind.Pump(context().now()));
    if (const int64_t left = tier->write_behind.size(); left > 0) {
      context().notify(
          fmt::format("{} blocks could not be written to the {} cache.", left, tier->link.name()));
    }
  }
}

std::vector<TierStats> Tiers::stats() const {
  std::vector<TierStats> all;
  if (ram_) {
    TierStats& stats = all.emplace_back(ram_stats_);
    stats.capacity_bytes = ram_->pool().capacity_bytes();
    stats.stored_bytes = ram_->pool().cached_bytes();
    stats.written_bytes = ram_->written_bytes();
    stats.evicted_blocks = ram_->pool().evictions();
  }
  for (SlowTier* tier : slow_) {
    TierStats& stats = all.emplace_back(tier->stats);
    stats.pending_blocks = tier->write_behind.size();
    stats.unwritten_blocks = tier->write_behind.lost_blocks();
    tier->AddStats(stats);
  }
  return all;
}

// A block that is erased or expired must go nowhere; only one that lacks room goes down, unless
// it is a checkpoint that the next block was going to replace.
void Tiers::OnUnpublish(BlockId id, RemovalCause cause) {
  const BlockPool& pool = cache_.pool();
  const bool evicted = IsEviction(cause) && !pool.is_rolling(id);
  if (evicted && ram_) {
    pages_.Read(pool.place(id),
                [&](std::span<const std::byte> page) { ram_->Put(pool, id, page); });
  }
  for (SlowTier* tier : slow_) tier->write_behind.Remove(id, evicted);
}

}  // namespace kvkeep
