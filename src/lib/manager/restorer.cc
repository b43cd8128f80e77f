#include "lib/manager/restorer.h"

#include <algorithm>
#include <chrono>
#include <numeric>
#include <span>
#include <unordered_map>
#include <utility>

namespace kvkeep {
namespace {

// Until a prefill has been timed. Few models are quicker on a CPU.
constexpr Seconds kAssumedComputePerToken{0.001};
// Shorter steps mostly read weights, and would make computing look slower than it is.
constexpr int32_t kMinTimedTokens = 32;
// A load is taken to save only this part of the compute, since the timing is an average
// and a prefix's first tokens are its cheapest.
constexpr double kSavedShare = 0.5;

// A load may pass blocks that the sequence holds, which a span or a bound then no longer sees, and
// it replaces any recurrent state. If that frees `lacking_bytes`, the sequence lets go of
// everything, and `needed` gains the rest.
bool TradeHeldBlocks(const BlockPool& pool, int64_t lacking_bytes, Sequence& sequence,
                     std::vector<NeededBlock>& needed) {
  const int32_t held_blocks = sequence.num_computed_tokens() / sequence.block_tokens();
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
  const auto give_up = [&](std::span<const BlockLease> leases) {
    for (const BlockLease& lease : leases) {
      if (lease && pool.holders(lease.id()) == 1) lacking_bytes -= pool.bytes(lease.id());
    }
  };
  for (const BlockTable& table : sequence.block_tables()) {
    give_up(std::span(table).first(held_blocks));
  }
  give_up(sequence.state().before());
  if (lacking_bytes > 0) return false;
  sequence.Release();
  needed.insert(needed.begin(), kept.begin(), kept.end());
  return true;
}

}  // namespace

void Restorer::PrefaultPool() {
  int64_t stored_bytes = 0;
  for (SlowTier* tier : tiers_.slow()) stored_bytes += tier->link.store().stats().bytes;
  if (stored_bytes == 0) return;
  // A prefix has many blocks of each attention group, and only one checkpoint.
  const int64_t groups =
      layout_.groups().empty() ? layout_.num_groups() : std::ssize(layout_.groups());
  std::vector<int64_t> bytes = SizeClassBytes(layout_);
  std::fill(bytes.begin() + groups, bytes.end(), 0);
  const int64_t rows =
      std::min(stored_bytes, pool_.capacity_bytes()) / std::reduce(bytes.begin(), bytes.end());
  for (int64_t& each : bytes) each *= rows;
  pages_.Prefault(bytes);
}

void Restorer::ObserveStep(int32_t tokens, Seconds time) {
  if (tokens < kMinTimedTokens) return;
  const Seconds sample = time / tokens;
  compute_per_token_ = 0.75 * compute_per_token_.value_or(sample) + 0.25 * sample;
}

// Under a budget a prefix may come in stages, each of which shows what the next needs.
void Restorer::Start(SequenceGroup& group, Instant now) {
  const Sequence& sequence = group.sequence();
  for (int32_t reached = -1;
       !pending_.contains(group.id()) && sequence.num_computed_tokens() > reached;) {
    reached = sequence.num_computed_tokens();
    StartStage(group, now);
    if (!sequence.drop_schedule().chooses()) return;
  }
}

void Restorer::StartStage(SequenceGroup& group, Instant now) {
  Sequence& sequence = group.sequence();
  TierState& state = group.tier_state();
  state.loading_bytes.reset();
  sequence.AdoptCachedPrefix();
  if (sequence.num_remaining_tokens() == 1 ||
      sequence.num_computed_tokens() == state.stuck_at_tokens ||
      sequence.num_computed_tokens() < state.next_search_tokens) {
    return;
  }
  Plan plan = PlanWorthwhile(group, now);
  if (plan.blocks.empty()) {
    if (sequence.has_state()) state.next_search_tokens = 2 * sequence.num_computed_tokens() + 1;
    return;
  }
  for (const NeededBlock& block : plan.blocks) {
    const auto loading = loading_keys_.find(block.key);
    if (loading == loading_keys_.end()) continue;
    if (loading->second->is_loading()) state.loading_bytes = 0;
    return;
  }
  // Others may have grown since the group was admitted. Computing a chunk makes room by the usual
  // rules. A group whose load has failed keeps what it holds, lest it lose that again and again.
  const int64_t lacking_bytes = BytesToHold(plan) - pool_.available_bytes();
  if (lacking_bytes > 0 &&
      (state.stuck_at_tokens || !TradeHeldBlocks(pool_, lacking_bytes, sequence, plan.blocks))) {
    return;
  }

  Pending& pending = pending_[group.id()];
  pending.group = &group;
  pending.restore =
      std::make_unique<Restore>(pool_, pages_, tiers_, state.owner, plan.blocks, plan.saves);
  for (const NeededBlock& block : plan.blocks) {
    if (block.source.tier == nullptr) continue;
    pending.keys.push_back(block.key);
    loading_keys_[block.key] = &group;
  }
  pending.end_tokens = sequence.PrefixTokens(plan.blocks.back().index + 1);
  state.loading_bytes = pending.restore->held_bytes();
  if (pending.keys.empty()) Finish(pending, now);  // RAM's blocks are in place already.
}

void Restorer::FinishDue(Instant now) {
  for (auto entry = pending_.begin(); entry != pending_.end();) {
    Pending& pending = (entry++)->second;
    TierState& state = pending.group->tier_state();
    const int32_t computed = pending.group->sequence().num_computed_tokens();
    const bool is_late = CostOf(pending, now) >= state.wait_budget;
    if (pending.restore->ended() || (can_race_ ? computed >= pending.end_tokens : is_late)) {
      Finish(pending, now);
    } else if (is_late && !state.racing_from_tokens) {
      state.loading_bytes.reset();
      state.racing_from_tokens = computed;
    }
  }
}

void Restorer::Abandon(SequenceGroup& group) {
  group.tier_state().loading_bytes.reset();
  group.tier_state().racing_from_tokens.reset();
  if (const auto entry = pending_.extract(group.id())) {
    for (const BlockKey& key : entry.mapped().keys) loading_keys_.erase(key);
  }
}

void Restorer::ClearUnfilled() {
  for (auto& [id, pending] : pending_) pending.restore->ClearUnfilled();
}

// What has arrived is of no use without the rest, and the group may have a step reserved.
bool Restorer::EndRaces(Instant now) {
  const size_t before = pending_.size();
  for (auto entry = pending_.begin(); entry != pending_.end();) {
    Pending& pending = (entry++)->second;
    if (pending.group->is_loading()) continue;
    pending.group->tier_state().wait_budget -= CostOf(pending, now);
    Abandon(*pending.group);
  }
  return pending_.size() < before;
}

Instant Restorer::NextDeadline(Instant now) const {
  Instant next = Instant::max();
  for (const auto& [id, pending] : pending_) {
    if (!pending.group->is_loading()) continue;
    const Seconds left = pending.group->tier_state().wait_budget - CostOf(pending, now);
    next = std::min(next, now + std::chrono::ceil<Instant::duration>(left));
  }
  return next;
}

// The longest prefix over the pool, RAM and `tiers` together.
Restorer::Plan Restorer::PlanFrom(const SequenceGroup& group,
                                  const std::vector<SlowTier*>& tiers) const {
  const Sequence& sequence = group.sequence();
  // Each key is located once, as a store may evict a block at any moment.
  std::unordered_map<BlockKey, BlockSource, DigestHash> located;
  const int32_t prefix_blocks = sequence.LongestPrefix([&](const BlockKey& key) {
    const auto source = tiers_.Locate(key, group.tier_state(), tiers, Recency::kRenew);
    return source && located.emplace(key, *source).second;
  });
  Plan plan;
  if (prefix_blocks == 0) return plan;
  const int32_t first_index = sequence.num_computed_tokens() / layout_.block_tokens();
  int32_t next_index = first_index;
  const auto add = [&](int32_t layer_group, int32_t index, const BlockKey& key) {
    const bool is_checkpoint = layer_group >= std::ssize(layout_.groups());
    if (is_checkpoint) next_index = first_index;  // It stands for every token.
    plan.blocks.push_back({.key = key,
                           .size_class = SizeClassOf(layout_, layer_group, index),
                           .bytes = layout_.BlockBytes(layer_group, index),
                           .index = index,
                           .source = located.at(key),
                           .skipped_blocks = std::max(index - next_index, 0),
                           .is_checkpoint = is_checkpoint});
    next_index = index + 1;
  };
  sequence.ForEachNeededBlock(prefix_blocks, add);
  plan.saves = kSavedShare * compute_per_token_.value_or(kAssumedComputePerToken) *
               (sequence.PrefixTokens(prefix_blocks) - sequence.num_computed_tokens());
  return plan;
}

// Leaves out tiers that have just failed, or that at their measured pace would lose to computing.
Restorer::Plan Restorer::PlanWorthwhile(SequenceGroup& group, Instant now) {
  Seconds& wait_budget = group.tier_state().wait_budget;
  std::vector<SlowTier*> tiers = tiers_.slow();
  std::erase_if(tiers, [&](const SlowTier* tier) {
    return wait_budget <= Seconds(0) || !tier->reader.usable();
  });
  const auto tier_of = [](const NeededBlock& block) { return block.source.tier; };
  while (true) {
    Plan plan = PlanFrom(group, tiers);
    const auto too_slow = std::ranges::find_if(tiers, [&](const SlowTier* tier) {
      int64_t bytes = 0;
      for (const NeededBlock& block : plan.blocks) {
        if (tier_of(block) == tier) bytes += block.bytes;
      }
      const Seconds wait(tier->seconds_per_byte * static_cast<double>(bytes));
      return now < tier->pace_known_until && wait > std::max(plan.saves, NegligibleWait(tiers_));
    });
    if (too_slow == tiers.end()) return plan;
    (*too_slow)->stats.bypassed_blocks += std::ranges::count(plan.blocks, *too_slow, tier_of);
    tiers.erase(too_slow);
    // The decision stands for the rest of this prefill, unless another tier takes over.
    if (tiers.empty()) wait_budget = Seconds(0);
  }
}

// A block that another sequence holds already takes no more of the pool.
int64_t Restorer::BytesToHold(const Plan& plan) const {
  int64_t bytes = 0;
  for (const NeededBlock& block : plan.blocks) {
    const bool in_pool = block.source.level == BlockSource::kPool;
    if (!in_pool || pool_.holders(*pool_.Find(block.key)) == 0) bytes += block.bytes;
  }
  return bytes;
}

Seconds Restorer::CostOf(const Pending& pending, Instant now) const {
  return can_race_ ? pending.restore->Elapsed(now) : pending.restore->Cost(now);
}

void Restorer::Finish(Pending& pending, Instant now) {
  SequenceGroup& group = *pending.group;
  TierState& state = group.tier_state();
  // A load that was ahead of computing takes nothing from the budget, but adds nothing either.
  state.wait_budget -= std::max(CostOf(pending, now), Seconds(0));
  bool complete = true;
  pending.restore->Finish(now, [&](const NeededBlock& block, bool arrived) {
    complete = complete && arrived;
    if (arrived) {
      OnArrival(state, block);
    } else if (block.source.tier != nullptr && !block.source.tier->is_local()) {
      state.remote_keys.erase(block.key);  // So that it is written again once it is computed.
    }
  });
  // While the restore still holds the blocks, so that none can be evicted in between.
  group.sequence().AdoptCachedPrefix();
  if (!complete) state.stuck_at_tokens = group.sequence().num_computed_tokens();
  Abandon(group);
}

void Restorer::OnArrival(TierState& state, const NeededBlock& block) {
  if (std::exchange(state.swapped_out, false)) ++swaps_;
  for (int32_t index = block.index - block.skipped_blocks; index <= block.index; ++index) {
    state.restored_from.emplace(index, block.source.name());
  }
  const bool has_other_tiers = tiers_.slow().size() > (block.source.tier != nullptr ? 1 : 0);
  if (has_other_tiers) tiers_.QueueWrite(state, block.key, block.index);  // They may lack it.
}

}  // namespace kvkeep
