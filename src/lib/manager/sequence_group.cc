#include "lib/manager/sequence_group.h"

#include <algorithm>
#include <utility>

namespace kvkeep {

SequenceGroup::SequenceGroup(uint64_t id, Sequence sequence, TierState tier_state)
    : id_(id), tier_state_(std::move(tier_state)), was_computed_(sequence.num_tokens()) {
  branches_.push_back(std::move(sequence));
}

// A beam search that is replaying has generated more than it now has.
int32_t SequenceGroup::generated_tokens() const {
  return std::max(depth(), static_cast<int32_t>(beam_steps_.size()));
}

int32_t SequenceGroup::CachedTokens(int32_t begin, int32_t end) const {
  end = std::min({end, FurthestComputed(), prompt_tokens()});
  if (begin >= end) return 0;
  return static_cast<int32_t>(
      std::count(was_computed_.begin() + begin, was_computed_.begin() + end, false));
}

std::map<std::string, int32_t> SequenceGroup::RestoredTokens() const {
  const int32_t block_tokens = sequence().block_tokens();
  std::map<std::string, int32_t> tokens;
  for (const auto& [index, tier] : tier_state_.restored_from) {
    const int32_t cached = CachedTokens(index * block_tokens, (index + 1) * block_tokens);
    if (cached > 0) tokens[std::string(tier)] += cached;
  }
  return tokens;
}

std::optional<int32_t> SequenceGroup::DroppedTokens() const {
  const DropSchedule& schedule = sequence().drop_schedule();
  if (!schedule.drops()) return std::nullopt;
  return schedule.DroppedTokensBy(FurthestComputed() - 1);
}

// Chunks double, so that a load which ends soon does not have to wait for a long step.
int32_t SequenceGroup::ChunkEnd() const {
  const int32_t end = sequence().ChunkEnd();
  if (!tier_state_.racing_from_tokens) return end;
  const int32_t computed = sequence().num_computed_tokens();
  const int32_t most =
      std::max(computed - *tier_state_.racing_from_tokens, sequence().block_tokens());
  return computed + std::min(end - computed, most);
}

bool SequenceGroup::WantsLogitsAfter(int32_t count) const {
  return count == sequence().num_remaining_tokens() && depth() >= std::ssize(beam_steps_);
}

int32_t SequenceGroup::LogitRows(int32_t count) const {
  const int32_t end = sequence().num_computed_tokens() + count;
  return std::clamp(end - sequence().logits_from(), WantsLogitsAfter(count) ? 1 : 0, count);
}

int32_t SequenceGroup::Commit(int32_t count) {
  const int32_t first = sequence().num_computed_tokens();
  for (int32_t position = first; position < std::min(first + count, prompt_tokens()); ++position) {
    was_computed_[position] = true;
  }
  for (Sequence& branch : branches_) branch.Commit(count);
  const auto recomputed = static_cast<int32_t>(
      std::clamp(furthest_before_preemption_ - first, 0, count) * branches_.size());
  if (sequence().num_remaining_tokens() == 0 && depth() < std::ssize(beam_steps_)) {
    Apply(beam_steps_[depth()]);
  }
  return recomputed;
}

SequenceGroup SequenceGroup::Fork(uint64_t id) const {
  SequenceGroup fork(id, sequence().Fork(), tier_state_);
  fork.tier_state_.racing_from_tokens.reset();  // The load is its parent's.
  fork.was_computed_ = was_computed_;
  return fork;
}

void SequenceGroup::ForkBranches(std::vector<Branch> next) {
  Apply(beam_steps_.emplace_back(std::move(next)));
}

void SequenceGroup::Suspend() {
  furthest_before_preemption_ = FurthestComputed();
  if (beam_steps_.empty()) return sequence().Suspend();
  while (branches_.size() > 1) branches_.pop_back();
  sequence().Rewind(prompt_tokens());
}

int32_t SequenceGroup::FurthestComputed() const {
  return std::max(furthest_before_preemption_, sequence().num_computed_tokens());
}

// The old branches go only after the new ones hold what they share.
void SequenceGroup::Apply(std::span<const Branch> next) {
  std::vector<Sequence> branches;
  branches.reserve(next.size());
  for (const Branch& branch : next) {
    branches.emplace_back(branches_[branch.parent].Fork()).Append(branch.token);
  }
  branches_.swap(branches);
}

std::span<const StepSequence> StepViews::Build(std::span<const GroupChunk> chunks,
                                               const BlockPool& pool, const Pages& pages) {
  tokens_.clear();
  blocks_.clear();
  tables_.clear();
  states_.clear();
  sequences_.clear();
  // Views point into these vectors, so they must not grow while they are filled.
  size_t tokens = 0;
  size_t tables = 0;
  size_t blocks = 0;
  size_t states = 0;
  for (const GroupChunk& chunk : chunks) {
    if (!chunk.draft.empty()) tokens += chunk.tokens + chunk.draft.size();
    for (const Sequence& branch : chunk.group->branches()) {
      tables += branch.block_tables().size();
      blocks += branch.block_tables().size() * branch.num_blocks();
      states += branch.state().after().size();
    }
  }
  tokens_.reserve(tokens);
  blocks_.reserve(blocks);
  tables_.reserve(tables);
  states_.reserve(states);

  for (const GroupChunk& chunk : chunks) {
    for (const Sequence& branch : chunk.group->branches()) {
      const int32_t first = branch.num_computed_tokens();
      const int32_t rows = chunk.group->LogitRows(chunk.tokens) + std::ssize(chunk.draft);
      sequences_.push_back(
          {.tokens = AddDraft(branch.tokens().subspan(first, chunk.tokens), chunk.draft),
           .first_position = first,
           .page_tables = AddTables(branch.block_tables(), pool, pages),
           .wants_logits = rows > 0,
           .logit_rows = std::max(rows, 1),
           .states = AddStates(branch.state(), pool, pages)});
    }
  }
  return sequences_;
}

std::span<const PageTable> StepViews::BuildTables(std::span<const BlockTable> tables,
                                                  const BlockPool& pool, const Pages& pages) {
  blocks_.reserve(tables.size() * tables.front().size());
  return AddTables(tables, pool, pages);
}

std::span<const Token> StepViews::AddDraft(std::span<const Token> known,
                                           std::span<const Token> draft) {
  if (draft.empty()) return known;
  tokens_.insert(tokens_.end(), known.begin(), known.end());
  tokens_.insert(tokens_.end(), draft.begin(), draft.end());
  return std::span(tokens_).last(known.size() + draft.size());
}

std::span<const PageTable> StepViews::AddTables(std::span<const BlockTable> tables,
                                                const BlockPool& pool, const Pages& pages) {
  for (const BlockTable& table : tables) {
    for (const BlockLease& lease : table) {
      blocks_.push_back(lease ? pages.At(pool.place(lease.id())).data() : nullptr);
    }
    tables_.emplace_back(std::span(blocks_).last(table.size()));
  }
  return std::span(tables_).last(tables.size());
}

std::span<const StatePages> StepViews::AddStates(const RecurrentState& state, const BlockPool& pool,
                                                 const Pages& pages) {
  const auto page = [&](const BlockLease& lease) {
    return pages.At(pool.place(lease.id())).data();
  };
  for (size_t group = 0; group < state.after().size(); ++group) {
    states_.push_back({.before = state.before().empty() ? nullptr : page(state.before()[group]),
                       .after = page(state.after()[group])});
  }
  return std::span(states_).last(state.after().size());
}

}  // namespace kvkeep
