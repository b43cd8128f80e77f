// The part of Sequence that only a model with recurrent layers uses.
#include <algorithm>
#include <iterator>
#include <utility>

#include "lib/cache/sequence.h"

namespace kvkeep {

int32_t Sequence::ChunkEnd() const {
  const std::optional<CheckpointPlan::Point> next = NextCheckpoint();
  return next ? std::min(next->position, StepEnd()) : StepEnd();
}

void Sequence::AnnouncePrompt(int32_t parting_blocks) {
  pending_prompt_ = std::make_unique<PendingPrompts::Entry>(
      cache_->pending_prompts(), chain_keys().first(num_reusable_blocks()));
  checkpoint_plan_.Add(parting_blocks * block_tokens(), CheckpointKind::kParted);
  // The furthest that the policy knows of, whether or not it has kept it.
  for (int32_t blocks = num_reusable_blocks(); blocks > 0 && returned_to_blocks_ == 0; --blocks) {
    NoteReturn(blocks);
  }
}

std::optional<int32_t> Sequence::CheckpointEnd() {
  // A fork that shares the state goes on from here, as a beam's children do.
  if (!has_state() || !scope_ || (state_.is_shared() && state_.can_be_published()))
    return std::nullopt;
  const int32_t blocks = num_computed_tokens_ / block_tokens();
  const int32_t position = blocks * block_tokens();
  if (position == num_computed_tokens_ && CanCheckpoint()) {
    TakeCheckpoint(position, CheckpointKind::kReplyEnd);
    return blocks - 1;
  }
  // A step that crossed the end of a block has left the rolling checkpoint further back.
  const int32_t rolling_blocks = rolling_position_ / block_tokens();
  if (!state_.KeepRolling(TraitsAt(rolling_position_, CheckpointKind::kReplyEnd),
                          BlockEndingAt(rolling_position_))) {
    return std::nullopt;
  }
  checkpoints_.insert(rolling_blocks);
  return rolling_blocks - 1;
}

std::optional<CheckpointPlan::Point> Sequence::NextCheckpoint() const {
  if (!has_state() || !scope_) return std::nullopt;
  return checkpoint_plan_.NextAfter(num_computed_tokens_, LastCheckpoint(), pending_prompt_.get());
}

int32_t Sequence::LastCheckpoint() const {
  const auto after = checkpoints_.upper_bound(num_computed_tokens_ / block_tokens());
  return after == checkpoints_.begin() ? 0 : *std::prev(after) * block_tokens();
}

bool Sequence::CanCheckpoint() const { return scope_ && state_.can_be_published(); }

// Sparse checkpoints are evicted first, so the others cannot count on them.
CheckpointTraits Sequence::TraitsAt(int32_t position, CheckpointKind kind) const {
  const int32_t otherwise = kind == CheckpointKind::kSparse ? LastCheckpoint() : 0;
  return {.kind = kind,
          .saved_tokens = position - otherwise,
          .added_tokens = std::max(position - returned_to_blocks_ * block_tokens(), 0),
          .lineage = lineage_};
}

// The first in the order of Release, so that all the rest are its ancestors.
const BlockLease& Sequence::BlockEndingAt(int32_t position) const {
  static const BlockLease kNone;
  for (const BlockTable& table : tables_) {
    if (position > 0 && table[(position - 1) / block_tokens()]) {
      return table[(position - 1) / block_tokens()];
    }
  }
  return kNone;
}

// The state is that at `position`.
void Sequence::TakeCheckpoint(int32_t position, CheckpointKind kind) {
  const int32_t index = (position - 1) / block_tokens();
  state_.Publish(ChainKeyOf(index), scope_->owner, TraitsAt(position, kind));
  rolling_position_ = kind == CheckpointKind::kRolling ? position : 0;
  if (rolling_position_ == 0 && position % block_tokens() == 0) checkpoints_.insert(index + 1);
}

void Sequence::NoteReturn(int32_t prefix_blocks) {
  if (prefix_blocks == returned_to_blocks_) return;
  const BlockKey key = KeyOf(cache_->layout().num_groups() - 1, prefix_blocks - 1);
  const std::optional<Lineage> lineage = cache_->pool().NoteReturn(key);
  if (!lineage || prefix_blocks < returned_to_blocks_) return;
  returned_to_blocks_ = prefix_blocks;
  if (lineage->turns > lineage_.turns) lineage_ = *lineage;
}

// Nobody knows where a reply will end, so the state at the end of each block is kept until the
// next.
void Sequence::ReserveState(int32_t count) {
  const bool at_block_end = num_computed_tokens_ % block_tokens() == 0;
  if (at_block_end && count % block_tokens() != 0 && CanCheckpoint() &&
      state_.CanRoll(ChainKeyOf(num_computed_tokens_ / block_tokens() - 1))) {
    TakeCheckpoint(num_computed_tokens_, CheckpointKind::kRolling);
  }
  state_.Reserve(/*keep=*/at_block_end);
}

// Before the count of computed tokens moves. A shared prefix's attention blocks are held by all who
// run on it, but its checkpoint is not, so in a full pool each queued prompt would compute the
// prefix again. A sequence therefore pins the latest checkpoint that another prompt is waiting for.
void Sequence::CommitState(int32_t num_computed_tokens) {
  if (pinned_position_ == 0 && IsAwaited(num_computed_tokens_) && state_.Pin()) {
    pinned_position_ = num_computed_tokens_;
  }
  state_.Commit(BlockEndingAt(num_computed_tokens_));
  if (!scope_) return;
  // A step that was longer than ChunkEnd may still end at a checkpoint.
  const std::optional<CheckpointPlan::Point> next =
      checkpoint_plan_.NextAfter(num_computed_tokens - 1, LastCheckpoint(), pending_prompt_.get());
  if (next && next->position == num_computed_tokens && next->kind != CheckpointKind::kRolling) {
    TakeCheckpoint(num_computed_tokens, next->kind);
  }
  if (!IsAwaited(pinned_position_) || IsAwaited(num_computed_tokens)) Unpin();
}

void Sequence::AdoptState(int32_t prefix_blocks) {
  const int32_t position = PrefixTokens(prefix_blocks);
  // A tier does not say why a checkpoint was taken. The policy keeps a better reason if it has one.
  state_.Adopt(ChainKeyOf(prefix_blocks - 1),
               {.kind = CheckpointKind::kSparse, .saved_tokens = position, .lineage = lineage_});
  if (position % block_tokens() != 0) return;  // What Suspend left.
  checkpoints_.insert(prefix_blocks);
  NoteReturn(prefix_blocks);
  if (prefix_blocks == num_reusable_blocks())
    state_.Describe(TraitsAt(position, CheckpointKind::kPromptEnd));
}

void Sequence::ReleaseState() {
  Unpin();
  state_.Release(BlockEndingAt(num_computed_tokens_));
  rolling_position_ = 0;
}

// Whether it has had a checkpoint at `position`, which another pending prompt could go on from.
bool Sequence::IsAwaited(int32_t position) const {
  const int32_t blocks = position / block_tokens();
  if (!scope_ || position % block_tokens() != 0 || !checkpoints_.contains(blocks)) return false;
  const int32_t own = pending_prompt_ && blocks <= pending_prompt_->num_blocks() ? 1 : 0;
  return cache_->pending_prompts().CountOf(chain_keys_[blocks - 1]) > own;
}

void Sequence::Unpin() { state_.Unpin(BlockEndingAt(std::exchange(pinned_position_, 0))); }

}  // namespace kvkeep
