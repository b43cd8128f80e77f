#include "lib/manager/restore.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace kvkeep {
namespace {

using Source = NeededBlock::Source;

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
  return block.source == Source::kPool || from_ram || (load != nullptr && load->filled(load_index));
}

Restore::Restore(const RestoreContext& context, std::shared_ptr<const Owner> owner,
                 const std::vector<NeededBlock>& blocks, Seconds saves)
    : context_(context), owner_(std::move(owner)), saves_(saves) {
  slots_.reserve(blocks.size());
  for (const NeededBlock& block : blocks) slots_.push_back({.block = block});
  AllocateAndTakeFromRam();
  for (const Slot& slot : slots_) {
    held_bytes_ += context_.pool.bytes(slot.lease.id());
    if (slot.block.tier != nullptr && slot.load == nullptr) StartTransfer(*slot.block.tier);
  }
}

Restore::~Restore() {
  for (const Transfer& transfer : transfers_) transfer.load->Abandon();
  while (!slots_.empty()) slots_.pop_back();  // Tails first, as a sequence does.
}

bool Restore::ended() const {
  return std::ranges::all_of(transfers_, [](const Transfer& t) { return t.load->ended(); });
}

Seconds Restore::Cost(Instant now) const {
  Seconds elapsed{0};
  for (const Transfer& transfer : transfers_) {
    elapsed = std::max(elapsed, transfer.load->Elapsed(now));
  }
  const auto arrived = std::ranges::find_if_not(slots_, &Slot::arrived) - slots_.begin();
  return elapsed - saves_ * arrived / std::max<size_t>(slots_.size(), 1);
}

void Restore::Finish(Instant now,
                     const std::function<void(const NeededBlock&, bool arrived)>& settled) {
  for (const Transfer& transfer : transfers_) {
    transfer.load->Abandon();
    RecordLoad(*transfer.tier, *transfer.load, now, context_.negligible_wait);
  }
  for (Slot& slot : slots_) {
    if (slot.block.source == Source::kPool) continue;
    if (slot.arrived()) context_.pool.Publish(slot.lease, slot.block.key, owner_->cache_owner());
    settled(slot.block, slot.arrived());
  }
}

// Making room evicts from the pool into RAM, and so from RAM too. Every source is therefore held
// before anything is allocated.
void Restore::AllocateAndTakeFromRam() {
  BlockPool& pool = context_.pool;
  std::vector<BlockLease> in_ram(slots_.size());
  for (size_t i = 0; i < slots_.size(); ++i) {
    const NeededBlock& block = slots_[i].block;
    if (block.source == Source::kPool) {
      slots_[i].lease = pool.Acquire(*pool.Find(block.key));
    } else if (block.source == Source::kRam) {
      in_ram[i] = context_.ram->pool().Acquire(*context_.ram->pool().Find(block.key));
    }
  }

  const Instant start = context_.tiers.now();
  TierStats& stats = context_.ram_stats;
  const int64_t hits_before = stats.hit_blocks;
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (!in_ram[i]) continue;
    Slot& slot = slots_[i];
    slot.lease = pool.Allocate(slot.block.size_class);
    slot.from_ram = context_.pages.Write(
        pool.place(slot.lease.id()),
        [&](std::span<std::byte> page) { return context_.ram->Take(std::move(in_ram[i]), page); });
    if (slot.from_ram) {
      ++stats.hit_blocks;
      stats.hit_bytes += pool.bytes(slot.lease.id());
    } else {
      ++stats.missed_blocks;
      ++stats.errors;
    }
  }
  if (stats.hit_blocks > hits_before) {
    ++stats.loads;
    stats.load_seconds += Seconds(context_.tiers.now() - start).count();
  }

  for (Slot& slot : slots_) {
    if (!slot.lease) slot.lease = pool.Allocate(slot.block.size_class);
  }
}

void Restore::StartTransfer(SlowTier& tier) {
  std::vector<Load::Target> targets;
  for (Slot& slot : slots_) {
    if (slot.block.tier != &tier) continue;
    slot.load_index = targets.size();
    const BlockId id = slot.lease.id();
    targets.push_back({slot.block.key, context_.pool.place(id), context_.pool.bytes(id)});
  }
  const auto load =
      std::make_shared<Load>(owner_, context_.pages, std::move(targets), context_.tiers.now());
  for (Slot& slot : slots_) {
    if (slot.block.tier == &tier) slot.load = load.get();
  }
  transfers_.push_back({&tier, load});
  tier.reader.Start(load);
}

}  // namespace kvkeep
