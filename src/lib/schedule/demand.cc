#include "lib/schedule/demand.h"

#include <algorithm>
#include <limits>

namespace kvkeep {

// No job is expected to grow by more than a quarter of the pool, so that a run of long replies
// cannot stop requests from running together.
DemandModel::DemandModel(const KvManager& manager, int32_t step_tokens)
    : layout_(manager.layout()),
      pool_(manager.pool()),
      step_tokens_(step_tokens),
      max_growth_tokens_(static_cast<int32_t>(
          std::min<int64_t>(layout_.TokensThatFit(pool_.capacity_bytes()) / 4, 1 << 20))) {}

void DemandModel::Learn(const Job& job) {
  const int32_t tokens = job.kv.generated_tokens();
  // A reply that its cap cut short says nothing about how long others may be.
  if (tokens == job.shape.max_tokens && tokens < reply_tokens_) return;
  reply_tokens_ += (tokens - reply_tokens_) / 8;
}

Demand DemandModel::ToFinish(const Job& job) const {
  const Sequence& sequence = job.sequence();
  return From(job, sequence.num_blocks(),
              sequence.state().BytesToReserve() - job.kv.loading_bytes());
}

Demand DemandModel::ToStart(const Job& job) const {
  const int32_t prefix_blocks = job.sequence().LongestCachedPrefix();
  int64_t unheld_bytes = layout_.StateBytes();  // Its own, which a checkpoint can become.
  job.sequence().ForEachNeededBlock(prefix_blocks,
                                    [&](int32_t group, int32_t, const BlockKey& key) {
                                      if (group >= std::ssize(layout_.groups())) return;
                                      const BlockId id = *pool_.Find(key);
                                      if (pool_.holders(id) == 0) unheld_bytes += pool_.bytes(id);
                                    });
  return From(job, prefix_blocks, unheld_bytes);
}

int64_t DemandModel::Share(const Job& job) const {
  int64_t bytes = ToFinish(job).expected_bytes + job.kv.loading_bytes();
  for (const Sequence& branch : job.kv.branches()) {
    for (const BlockTable& table : branch.block_tables()) {
      for (const BlockLease& lease : table) {
        if (lease) bytes += pool_.bytes(lease.id()) / pool_.holders(lease.id());
      }
    }
    for (const BlockLease& lease : branch.state().before()) {
      bytes += pool_.bytes(lease.id()) / pool_.holders(lease.id());
    }
  }
  return bytes;
}

// At least a block, so that a job is not admitted only to be preempted.
int32_t DemandModel::ExpectedGrowth(const Job& job) const {
  const int32_t generated = job.kv.generated_tokens();
  const int32_t likely =
      std::min(static_cast<int32_t>(reply_tokens_) - generated, max_growth_tokens_);
  return std::min(std::max(likely, layout_.block_tokens()), job.shape.max_tokens - generated - 1);
}

int64_t DemandModel::OwnBytes(const Sequence& sequence) const {
  int64_t bytes = 0;
  for (const BlockTable& table : sequence.block_tables()) {
    for (const BlockLease& lease : table) {
      if (lease && pool_.holders(lease.id()) == 1) bytes += pool_.bytes(lease.id());
    }
  }
  return bytes;
}

// The most that a bound lets one sequence add to the pool's load. Dropping a shared block frees
// nothing, so those do not count as held.
int64_t DemandModel::Headroom(const Job& job) const {
  const DropSchedule& schedule = job.sequence().drop_schedule();
  if (!schedule.drops()) return std::numeric_limits<int64_t>::max();
  return std::max<int64_t>(schedule.PeakBytes(layout_, kNever, step_tokens_) -
                               OwnBytes(job.sequence()) - job.kv.loading_bytes(),
                           0);
}

// For a job that has `held_blocks` already. `adjustment_bytes` corrects for blocks that it has and
// nobody holds yet, or that it holds and has yet to load, and for a state that it lacks.
Demand DemandModel::From(const Job& job, int32_t held_blocks, int64_t adjustment_bytes) const {
  // Of the attention layers' blocks [first, end).
  const auto bytes = [&](int32_t first, int32_t end) -> int64_t {
    if (first >= end) return 0;
    const int64_t from_start =
        layout_.PeakBytes((end - first) * layout_.block_tokens(), step_tokens_) -
        layout_.StateBytes();
    return first == 0 ? from_start : from_start - layout_.FirstRowBytes() + layout_.RowBytes();
  };
  const int32_t known_tokens = job.sequence().num_tokens();
  const int32_t final_tokens =
      job.kv.prompt_tokens() + job.kv.generated_tokens() + ExpectedGrowth(job);
  // Each further branch has its own state, and its own blocks from the one that it shares last.
  const int64_t headroom = Headroom(job);
  const int64_t branch =
      std::min(bytes(known_tokens / layout_.block_tokens(), layout_.BlocksFor(final_tokens)) +
                   layout_.StateBytes(),
               headroom);
  const auto to_reach = [&](int32_t tokens) {
    return std::clamp<int64_t>(bytes(held_blocks, layout_.BlocksFor(tokens)) + adjustment_bytes, 0,
                               headroom);
  };
  return {to_reach(known_tokens), to_reach(final_tokens) + std::min((job.shape.width - 1) * branch,
                                                                    pool_.capacity_bytes() / 4)};
}

}  // namespace kvkeep
