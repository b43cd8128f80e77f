#include "lib/manager/restorer.h"

#include <algorithm>
#include <chrono>
#include <span>
#include <unordered_map>
#include <utility>

namespace kvkeep {
namespace {

using Source = NeededBlock::Source;

// Until a prefill has been timed. Few models are quicker on a CPU.
constexpr Seconds kAssumedComputePerToken{0.001};
// Shorter steps mostly read weights, and would make computing look slower than it is.
constexpr int32_t kMinTimedTokens = 32;
// A load is credited with only part of the compute that it saves, since the timing is an average
// and a prefix's first tokens are its cheapest.
constexpr double kCreditedShare = 0.5;

// A load may pass blocks that the sequence holds, which a span or a bound then no longer sees. If
// that frees `lacking_bytes`, the sequence lets go of everything, and `needed` gains the rest.
bool TradeHeldBlocks(const BlockPool& pool, int32_t block_tokens, int64_t lacking_bytes,
                     Sequence& sequence, std::vector<NeededBlock>& needed) {
  if (sequence.tail_key()) return false;
  const int32_t held_blocks = sequence.num_computed_tokens() / block_tokens;
  Sequence unstarted = sequence.Fork();
  unstarted.Release();
  std::vector<NeededBlock> kept;
  const int32_t prefix_blocks = needed.back().index + 1;
  unstarted.ForEachNeededBlock(prefix_blocks, [&](int32_t, int32_t index, const BlockKey& key) {
    if (index < held_blocks) kept.push_back({.key = key, .index = index});
  });
  for (const NeededBlock& block : kept) {
    const std::optional<BlockId> id = pool.Find(block.key);
    if (!id) return false;
    if (pool.holders(*id) <= 1) lacking_bytes += pool.bytes(*id);
  }
  for (const BlockTable& table : sequence.block_tables()) {
    for (const BlockLease& lease : std::span(table).first(held_blocks)) {
      if (lease && pool.holders(lease.id()) == 1) lacking_bytes -= pool.bytes(lease.id());
    }
  }
  if (lacking_bytes > 0) return false;
  sequence.Release();
  needed.insert(needed.begin(), kept.begin(), kept.end());
  return true;
}

}  // namespace

Restorer::Restorer(const RestoreContext& context, const Layout& layout,
                   std::vector<SlowTier*> tiers, ArrivalListener on_arrival)
    : context_(context),
      layout_(layout),
      tiers_(std::move(tiers)),
      on_arrival_(std::move(on_arrival)) {}

void Restorer::ObserveStep(int32_t tokens, Seconds time) {
  if (tokens < kMinTimedTokens) return;
  const Seconds sample = time / tokens;
  compute_per_token_ = 0.75 * compute_per_token_.value_or(sample) + 0.25 * sample;
}

// Under a budget a prefix may come in stages, each of which shows what the next needs.
void Restorer::Start(Job& job, Lookup& lookup, Instant now) {
  for (int32_t reached = -1;
       !pending_.contains(job.id()) && job.sequence().num_computed_tokens() > reached;) {
    reached = job.sequence().num_computed_tokens();
    StartStage(job, lookup, now);
    if (!job.sequence().drop_schedule().chooses()) return;
  }
}

void Restorer::StartStage(Job& job, Lookup& lookup, Instant now) {
  job.set_loading_bytes(std::nullopt);
  job.sequence().AdoptCachedPrefix();
  if (job.sequence().num_remaining_tokens() == 1 ||
      job.sequence().num_computed_tokens() == lookup.stuck_at_tokens) {
    return;
  }
  Plan plan = PlanWorthwhile(job.sequence(), lookup, now);
  if (plan.blocks.empty()) return;
  if (std::ranges::any_of(plan.blocks, [&](const NeededBlock& block) {
        return loading_keys_.contains(block.key);
      })) {
    job.set_loading_bytes(0);
    return;
  }
  // Others may have grown since the job was admitted. Computing a chunk makes room by the usual
  // rules. A job whose load has failed keeps what it holds, lest it lose that again and again.
  const int64_t lacking_bytes = BytesToHold(plan) - context_.pool.available_bytes();
  if (lacking_bytes > 0 &&
      (lookup.stuck_at_tokens || !TradeHeldBlocks(context_.pool, layout_.block_tokens(),
                                                  lacking_bytes, job.sequence(), plan.blocks))) {
    return;
  }

  Pending& pending = pending_[job.id()];
  pending = {&job,
             &lookup,
             {},
             std::make_unique<Restore>(context_, lookup.owner, plan.blocks, plan.saves)};
  for (const NeededBlock& block : plan.blocks) {
    if (block.tier != nullptr) pending.keys.push_back(block.key);
  }
  loading_keys_.insert(pending.keys.begin(), pending.keys.end());
  job.set_loading_bytes(pending.restore->held_bytes());
  if (pending.keys.empty()) Finish(pending, now);
}

void Restorer::FinishDue(Instant now) {
  for (auto entry = pending_.begin(); entry != pending_.end();) {
    Pending& pending = (entry++)->second;
    if (pending.restore->ended() || pending.restore->Cost(now) >= pending.lookup->patience) {
      Finish(pending, now);
    }
  }
}

void Restorer::Abandon(Job& job) {
  job.set_loading_bytes(std::nullopt);
  if (const auto entry = pending_.extract(job.id())) {
    for (const BlockKey& key : entry.mapped().keys) loading_keys_.erase(key);
  }
}

std::optional<Instant> Restorer::NextDeadline(Instant now) const {
  std::optional<Instant> next;
  for (const auto& [id, pending] : pending_) {
    const Seconds left = pending.lookup->patience - pending.restore->Cost(now);
    next =
        std::min(next.value_or(Instant::max()), now + std::chrono::ceil<Instant::duration>(left));
  }
  return next;
}

std::optional<NeededBlock> Restorer::Locate(const BlockKey& key, const Lookup& lookup,
                                            const std::vector<SlowTier*>& tiers) const {
  if (context_.pool.Find(key)) return NeededBlock{.key = key, .source = Source::kPool};
  if (context_.ram != nullptr && context_.ram->pool().Find(key)) {
    return NeededBlock{.key = key, .source = Source::kRam};
  }
  for (SlowTier* tier : tiers) {
    if (tier->is_local() ? tier->HasLocally(*lookup.owner, key)
                         : lookup.remote_keys.contains(key)) {
      return NeededBlock{.key = key, .source = Source::kSlowTier, .tier = tier};
    }
  }
  return std::nullopt;
}

// The longest prefix over the pool, RAM and `tiers` together.
Restorer::Plan Restorer::PlanFrom(const Sequence& sequence, const Lookup& lookup,
                                  const std::vector<SlowTier*>& tiers) const {
  // Each key is located once, as a store may evict a block at any moment.
  std::unordered_map<BlockKey, NeededBlock, DigestHash> located;
  const int32_t prefix_blocks = sequence.LongestPrefix([&](const BlockKey& key) {
    const std::optional<NeededBlock> block = Locate(key, lookup, tiers);
    return block && located.emplace(key, *block).second;
  });
  Plan plan;
  if (prefix_blocks == 0) return plan;
  int32_t next_index = sequence.num_computed_tokens() / layout_.block_tokens();
  sequence.ForEachNeededBlock(prefix_blocks,
                              [&](int32_t group, int32_t index, const BlockKey& key) {
                                NeededBlock& block = plan.blocks.emplace_back(located.at(key));
                                block.size_class = SizeClassOf(layout_, group, index);
                                block.bytes = layout_.BlockBytes(group, index);
                                block.index = index;
                                block.skipped_blocks = std::max(index - next_index, 0);
                                next_index = index + 1;
                              });
  plan.saves = kCreditedShare * compute_per_token_.value_or(kAssumedComputePerToken) *
               (sequence.PrefixTokens(prefix_blocks) - sequence.num_computed_tokens());
  return plan;
}

// Leaves out tiers that are resting, or that at their measured pace would lose to computing.
Restorer::Plan Restorer::PlanWorthwhile(const Sequence& sequence, Lookup& lookup, Instant now) {
  std::vector<SlowTier*> tiers = tiers_;
  std::erase_if(tiers, [&](const SlowTier* tier) {
    return lookup.patience <= Seconds(0) || !tier->reader.usable();
  });
  while (true) {
    Plan plan = PlanFrom(sequence, lookup, tiers);
    const auto too_slow = std::ranges::find_if(tiers, [&](const SlowTier* tier) {
      int64_t bytes = 0;
      for (const NeededBlock& block : plan.blocks) {
        if (block.tier == tier) bytes += block.bytes;
      }
      const Seconds wait(tier->seconds_per_byte * static_cast<double>(bytes));
      return now < tier->pace_known_until && wait > std::max(plan.saves, context_.negligible_wait);
    });
    if (too_slow == tiers.end()) return plan;
    (*too_slow)->stats.bypassed_blocks +=
        std::ranges::count(plan.blocks, *too_slow, &NeededBlock::tier);
    tiers.erase(too_slow);
    // The decision stands for the rest of this prefill, unless another tier takes over.
    if (tiers.empty()) lookup.patience = Seconds(0);
  }
}

int64_t Restorer::BytesToHold(const Plan& plan) const {
  const BlockPool& pool = context_.pool;
  int64_t bytes = 0;
  for (const NeededBlock& block : plan.blocks) {
    if (block.source == Source::kPool && pool.holders(*pool.Find(block.key)) > 0) continue;
    bytes += block.bytes;
  }
  return bytes;
}

void Restorer::Finish(Pending& pending, Instant now) {
  Lookup& lookup = *pending.lookup;
  // A load that was ahead of computing costs no patience, but earns none either.
  lookup.patience -= std::max(pending.restore->Cost(now), Seconds(0));
  bool complete = true;
  pending.restore->Finish(now, [&](const NeededBlock& block, bool arrived) {
    complete = complete && arrived;
    if (arrived) {
      on_arrival_(lookup, block);
    } else if (block.tier != nullptr && !block.tier->is_local()) {
      lookup.remote_keys.erase(block.key);
    }
  });
  Sequence& sequence = pending.job->sequence();
  sequence.AdoptCachedPrefix();
  if (!complete) lookup.stuck_at_tokens = sequence.num_computed_tokens();
  Abandon(*pending.job);
}

}  // namespace kvkeep
