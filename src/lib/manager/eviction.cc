#include "lib/manager/eviction.h"

#include <fmt/format.h>

#include <algorithm>
#include <string>

#include "lib/cache/block_keys.h"

namespace kvkeep {
namespace {

bool SeesAll(const Layout& layout) {
  const auto is_full = [](const LayerGroup& group) { return group.span == AttentionSpan{}; };
  return !layout.has_state() && std::ranges::all_of(layout.groups(), is_full);
}

}  // namespace

Eviction::Eviction(const ModelInfo& info, const KvManagerOptions& options,
                   const TierBackends& backends, KvCache& cache, Tiers& tiers)
    : pool_(cache.pool()),
      tiers_(tiers),
      num_groups_(info.layout.num_groups()),
      sees_all_(SeesAll(info.layout)) {
  if (options.evict_by_lru) return;
  const Layout& layout = info.layout;
  const size_t evicted_keys = options.history.evicted_keys;
  policy_ = std::make_shared<TierPolicy>(evicted_keys);
  policy_->set_doubling_depth(static_cast<double>(kDoublingDepthTokens) / layout.block_tokens());
  cache.pool().set_policy(layout.has_state() ? MakeCheckpointPolicy(layout, policy_, evicted_keys)
                                             : MakeLearnedPolicy(policy_, CacheTier::kPool));
  if (RamStore* ram = tiers.ram())
    ram->pool().set_policy(MakeLearnedPolicy(policy_, CacheTier::kRam));
  if (SlowTier* disk = tiers.disk()) disk->link.store().EvictBy(policy_);

  // By the model's shape, so that new weights, which get the same traffic, start where these ended.
  const std::string name =
      fmt::format("{} {} {}", info.vocab_size, layout.block_tokens(), layout.RowBytes());
  learned_.emplace_back(backends.state_directory, name, *policy_);
  if (ReuseModel* model = cache.pool().policy().model()) {
    learned_.emplace_back(backends.state_directory, name + " checkpoints", *model);
  }
}

void Eviction::Begin(const SequenceGroup& group, Instant now) {
  if (!policy_) return;
  const Sequence& sequence = group.sequence();
  // The window or checkpoint from which it could go on is no part of what it leaves at its end.
  const auto is_known = [&](const BlockKey& key) { return policy_->Knows(DigestHash()(key)); };
  const bool needs_all = sees_all_ && !sequence.drop_schedule().drops();
  const int32_t hit_blocks = needs_all ? 0 : sequence.LongestPrefix(is_known);
  policy_->Use(HashesOf(sequence.UsefulKeys(hit_blocks)), KeySpan::kWhole, now);
  if (SlowTier* disk = tiers_.disk()) disk->is_short = policy_->IsDiskShort();
}

void Eviction::Suspend(SequenceGroup& group, Instant now) {
  if (!policy_) return;
  // The first branch comes last, since only that one goes to the tiers.
  IndexedKeys keys;
  for (size_t branch = group.branches().size(); branch-- > 0;) {
    const Sequence& sequence = group.branches()[branch];
    keys = sequence.UsefulKeys();
    for (int32_t layers = 0; sequence.tail_key() && layers < num_groups_; ++layers) {
      keys.emplace_back(sequence.num_reusable_blocks(), GroupKey(*sequence.tail_key(), layers));
    }
    policy_->Use(HashesOf(keys), KeySpan::kWhole, now);
  }
  if (group.tier_state().awaits_disk) WriteFirst(group.tier_state(), keys, keys.size());
}

void Eviction::End(SequenceGroup& group, ReplyEnding ending, Instant now) {
  if (!policy_) return;
  IndexedKeys keys;
  for (size_t branch = group.branches().size(); branch-- > 0;) {
    keys = group.branches()[branch].UsefulKeys();
    policy_->Renew(HashesOf(keys), now, {ending, group.generated_tokens()});
  }
  TierState& state = group.tier_state();
  if (!state.awaits_disk) return;
  const int32_t retained_blocks = state.retained_tokens / group.sequence().block_tokens();
  const size_t retained =
      std::ranges::count_if(keys, [&](const auto& key) { return key.first < retained_blocks; });
  WriteFirst(state, keys, std::max(retained, policy_->CountWorthWriting(hashes_)));
}

void Eviction::WriteFirst(TierState& state, const IndexedKeys& keys, size_t count) {
  SlowTier& disk = *tiers_.disk();
  for (const auto& [index, key] : keys) {
    if (count > 0) {
      --count;
      tiers_.QueueWriteTo(disk, state, key, index);
    } else if (pool_.Find(key) && !disk.Has(state, key, Recency::kKeep)) {
      ++disk.stats.declined_blocks;
    }
  }
}

void Eviction::Poll(Instant now) {
  for (LearnedState& state : learned_) state.Poll(now);
  SlowTier* disk = tiers_.disk();
  if (!policy_ || disk == nullptr) return;
  const int64_t lost_writes = disk->write_behind.lost_blocks();
  if (std::exchange(lost_writes_, lost_writes) < lost_writes) policy_->NoteLostWrite();
}

std::span<const uint64_t> Eviction::HashesOf(const IndexedKeys& keys) {
  hashes_.clear();
  for (const auto& [index, key] : keys) hashes_.push_back(DigestHash()(key));
  return hashes_;
}

}  // namespace kvkeep
