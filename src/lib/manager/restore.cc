#include "lib/manager/restore.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace kvkeep {
namespace {

// After this long, a tier that was too slow gets another try.
constexpr std::chrono::seconds kPaceMemory{3};

void RecordLoad(SlowTier& tier, const Load& load, Instant now, Seconds negligible_wait) {
  int64_t bytes = 0;
  for (size_t index = 0; index < load.targets().size(); ++index) {
    ++(load.filled(index) ? tier.stats.hit_blocks : tier.stats.missed_blocks);
    if (load.filled(index)) bytes += load.targets()[index].bytes;
  }
  const Seconds elapsed = load.Elapsed(now);
  tier.stats.hit_bytes += bytes;
  tier.stats.load_seconds += elapsed.count();
  ++tier.stats.loads;
  if (!load.ended()) tier.link.ReportError("a read fell behind recomputation, and was given up");
  if (elapsed > negligible_wait) {
    tier.seconds_per_byte = elapsed.count() / static_cast<double>(std::max<int64_t>(bytes, 1));
    tier.pace_known_until = now + kPaceMemory;
  }
}

}  // namespace

bool Restore::Slot::arrived() const {
  return block.source.level == BlockSource::kPool || from_ram ||
         (load != nullptr && load->filled(load_index));
}

Restore::Restore(BlockPool& pool, Pages& pages, Tiers& tiers, std::shared_ptr<const Owner> owner,
                 const std::vector<NeededBlock>& blocks, Seconds saves)
    : pool_(pool), pages_(pages), tiers_(tiers), owner_(std::move(owner)), saves_(saves) {
  slots_.reserve(blocks.size());
  for (const NeededBlock& block : blocks) slots_.push_back({.block = block});
  AllocateAndTakeFromRam();
  for (const Slot& slot : slots_) {
    held_bytes_ += pool_.bytes(slot.lease.id());
    if (slot.block.source.tier != nullptr && slot.load == nullptr)
      StartTransfer(*slot.block.source.tier);
  }
}

// Once a load is abandoned no I/O thread writes its pages, so they may go back to the pool.
Restore::~Restore() {
  for (const Transfer& transfer : transfers_) transfer.load->Abandon();
  const BlockPool::ChainRelease chain(pool_);
  while (!slots_.empty()) slots_.pop_back();  // Tails first, as a sequence does.
}

bool Restore::ended() const {
  return std::ranges::all_of(transfers_, [](const Transfer& t) { return t.load->ended(); });
}

Seconds Restore::Elapsed(Instant now) const {
  Seconds elapsed{0};
  for (const Transfer& transfer : transfers_) {
    elapsed = std::max(elapsed, transfer.load->Elapsed(now));
  }
  return elapsed;
}

Seconds Restore::Cost(Instant now) const {
  // Blocks after a gap save nothing, since a hit is a prefix. A checkpoint is too large to come
  // within the timeout, so its share counts from the start, up to what a slow link would need.
  constexpr double kSlowBytesPerSecond = 64 << 20;
  Seconds saved{0};
  bool gap = false;
  for (const Slot& slot : slots_) {
    const auto bytes = static_cast<double>(pool_.bytes(slot.lease.id()));
    const Seconds share = saves_ * bytes / held_bytes_;
    gap = gap || !slot.arrived();
    if (!gap) saved += share;
    if (gap && slot.block.is_checkpoint)
      saved += std::min(share, Seconds(bytes / kSlowBytesPerSecond));
  }
  return Elapsed(now) - saved;
}

void Restore::ClearUnfilled() {
  for (const Transfer& transfer : transfers_) transfer.load->ClearUnfilled(pages_);
}

void Restore::Finish(Instant now,
                     const std::function<void(const NeededBlock&, bool arrived)>& settled) {
  for (const Transfer& transfer : transfers_) {
    transfer.load->Abandon();
    RecordLoad(*transfer.tier, *transfer.load, now, NegligibleWait(tiers_));
  }
  for (Slot& slot : slots_) {
    if (slot.block.source.level == BlockSource::kPool) continue;
    if (slot.arrived()) pool_.Publish(slot.lease, slot.block.key, owner_->cache_owner());
    settled(slot.block, slot.arrived());
  }
}

// Making room evicts from the pool into RAM, and so from RAM too. Every source is therefore held
// before anything is allocated.
void Restore::AllocateAndTakeFromRam() {
  RamStore* ram = tiers_.ram();
  std::vector<BlockLease> in_ram(slots_.size());
  for (size_t i = 0; i < slots_.size(); ++i) {
    const NeededBlock& block = slots_[i].block;
    if (block.source.level == BlockSource::kPool) {
      slots_[i].lease = pool_.Acquire(*pool_.Find(block.key));
    } else if (block.source.level == BlockSource::kRam) {
      in_ram[i] = ram->pool().Acquire(*ram->pool().Find(block.key));
    }
  }

  const Instant start = tiers_.context().now();
  TierStats& stats = tiers_.ram_stats();
  const int64_t hits_before = stats.hit_blocks;
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (!in_ram[i]) continue;
    Slot& slot = slots_[i];
    slot.lease = pages_.AllocateUncleared(pool_, slot.block.size_class);
    slot.from_ram = pages_.Write(pool_.place(slot.lease.id()), [&](std::span<std::byte> page) {
      return ram->Take(std::move(in_ram[i]), page);
    });
    if (slot.from_ram) {
      ++stats.hit_blocks;
      stats.hit_bytes += pool_.bytes(slot.lease.id());
    } else {
      ++stats.missed_blocks;
      ++stats.errors;
    }
  }
  if (stats.hit_blocks > hits_before) {
    ++stats.loads;
    stats.load_seconds += Seconds(tiers_.context().now() - start).count();
  }

  for (Slot& slot : slots_) {
    if (!slot.lease) slot.lease = pages_.AllocateUncleared(pool_, slot.block.size_class);
  }
}

void Restore::StartTransfer(SlowTier& tier) {
  std::vector<Load::Target> targets;
  for (Slot& slot : slots_) {
    if (slot.block.source.tier != &tier) continue;
    slot.load_index = targets.size();
    const BlockId id = slot.lease.id();
    targets.push_back({slot.block.key, pool_.place(id), pool_.bytes(id)});
  }
  const auto load =
      std::make_shared<Load>(owner_, pages_, std::move(targets), tiers_.context().now());
  for (Slot& slot : slots_) {
    if (slot.block.source.tier == &tier) slot.load = load.get();
  }
  transfers_.push_back({&tier, load});
  tier.reader.Start(load);
}

}  // namespace kvkeep
