#include "lib/cache/sequence.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <utility>

#include "lib/base/check.h"
#include "lib/cache/block_keys.h"

namespace kvkeep {

int32_t FirstBlindTo(const AttentionSpan& span, int32_t position) {
  if (span.kind == AttentionSpan::Kind::kFull) return kNever;
  const int64_t from =
      span.kind == AttentionSpan::Kind::kSliding ? position : span.FirstVisible(position);
  return static_cast<int32_t>(std::min<int64_t>(from + span.tokens, kNever));
}

Sequence::Sequence(KvCache& cache, std::optional<CacheScope> scope, std::vector<Token> tokens,
                   const DropSchedule& schedule)
    : cache_(&cache),
      scope_(scope),
      tokens_(std::move(tokens)),
      tables_(cache.layout().groups().size()),
      drops_(schedule),
      out_of_window_(cache.layout(), cache.pool()),
      state_(cache) {
  ExtendKeys();
  RecallDrops();
  out_of_window_.AddResumePoint(num_tokens());
  if (has_state()) {
    checkpoint_plan_ = {cache.layout(), cache.options().checkpoint_rule, num_tokens()};
  }
}

int32_t Sequence::StepEnd() const {
  return std::min(num_tokens(), drop_schedule().NextDropAfter(num_computed_tokens_));
}

int32_t Sequence::num_reusable_blocks() const {
  return scope_ ? std::max(num_tokens() - 1, 0) / block_tokens() : 0;
}

void Sequence::Append(Token token) {
  tokens_.push_back(token);
  ExtendKeys();
}

int32_t Sequence::LongestPrefix(const std::function<bool(const BlockKey&)>& has) const {
  return LongestPrefixUpTo(drops_.known_until(), has);
}

int32_t Sequence::LongestPrefixInStages(const std::function<bool(const BlockKey&)>& has) const {
  return LongestPrefixUpTo(kNever, has);
}

int32_t Sequence::LongestAttentionPrefix(const std::function<bool(const BlockKey&)>& has) const {
  int32_t longest = 0;
  ForEachAttentionPrefix(drops_.known_until(), has, [&](int32_t blocks) { longest = blocks; });
  return longest;
}

// Checkpoints are sought from the far end, so that a tier renews only the one that is used.
int32_t Sequence::LongestPrefixUpTo(int32_t position,
                                    const std::function<bool(const BlockKey&)>& has) const {
  std::vector<int32_t> prefixes;
  ForEachAttentionPrefix(position, has, [&](int32_t blocks) { prefixes.push_back(blocks); });
  const auto state_groups = std::views::iota(num_tables(), cache_->layout().num_groups());
  for (; !prefixes.empty(); prefixes.pop_back()) {
    const auto has_part = [&](int32_t group) { return has(KeyOf(group, prefixes.back() - 1)); };
    if (std::ranges::all_of(state_groups, has_part)) return prefixes.back();
  }
  return 0;
}

// Shortest first. A missing block need not end the search: a span may have left it behind further
// on.
void Sequence::ForEachAttentionPrefix(int32_t position,
                                      const std::function<bool(const BlockKey&)>& has,
                                      const std::function<void(int32_t)>& visit) const {
  if (num_remaining_tokens() <= 1) return;
  const int32_t end = std::min(num_reusable_blocks() + (tail_key_ ? 1 : 0),
                               std::min(position, logits_from_) / block_tokens());
  int32_t past_misses = 0;  // The first position that sees none of the missing blocks.
  for (int32_t index = num_computed_tokens_ / block_tokens(); index < end; ++index) {
    for (int32_t group = 0; group < num_tables(); ++group) {
      if (!has(KeyOf(group, index))) past_misses = std::max(past_misses, ViewOf(group, index).end);
      if (past_misses > PrefixTokens(end)) return;
    }
    if (past_misses <= PrefixTokens(index + 1)) visit(index + 1);
  }
}

int32_t Sequence::LongestCachedPrefix() const {
  return LongestPrefix(
      [this](const BlockKey& key) { return cache_->pool().Find(key).has_value(); });
}

int32_t Sequence::PrefixTokens(int32_t prefix_blocks) const {
  return std::min(prefix_blocks * block_tokens(), num_tokens() - 1);
}

void Sequence::ForEachNeededBlock(int32_t prefix_blocks, const BlockVisitor& visit) const {
  for (int32_t index = num_computed_tokens_ / block_tokens(); index < prefix_blocks; ++index) {
    for (int32_t group = 0; group < num_tables(); ++group) {
      if (ViewOf(group, index).end <= PrefixTokens(prefix_blocks)) continue;
      visit(group, index, KeyOf(group, index));
    }
  }
  if (prefix_blocks <= num_computed_tokens_ / block_tokens()) return;
  for (int32_t group = num_tables(); group < cache_->layout().num_groups(); ++group) {
    visit(group, prefix_blocks - 1, KeyOf(group, prefix_blocks - 1));
  }
}

std::vector<BlockKey> Sequence::BlockKeys() const {
  std::vector<BlockKey> keys;
  for (int32_t index = 0; index < std::ssize(chain_keys_); ++index) {
    const bool has_checkpoint = checkpoints_.contains(index + 1);
    const int32_t groups = has_checkpoint ? cache_->layout().num_groups() : num_tables();
    for (int32_t group = 0; group < groups; ++group) {
      keys.push_back(GroupKey(chain_keys_[index], group));
    }
  }
  return keys;
}

std::vector<std::pair<int32_t, BlockKey>> Sequence::UsefulKeys(int32_t hit_blocks) const {
  std::vector<std::pair<int32_t, BlockKey>> keys;
  const auto blocks = static_cast<int32_t>(chain_keys_.size());
  for (int32_t index = 0; index < blocks; ++index) {
    const int32_t next_end = PrefixTokens(index < hit_blocks ? hit_blocks : blocks);
    for (int32_t group = 0; group < cache_->layout().num_groups(); ++group) {
      const bool is_useful =
          group < num_tables()
              ? ViewOf(group, index).end > next_end || out_of_window_.IsWanted(ViewOf(group, index))
              : index + 1 == hit_blocks || checkpoints_.contains(index + 1);
      if (is_useful) keys.emplace_back(index, GroupKey(chain_keys_[index], group));
    }
  }
  return keys;
}

void Sequence::AdoptCachedPrefix() {
  RecallDrops();
  if (num_computed_tokens_ == 0) NoteSharedPrefix();
  // Under a budget, each jump may reveal the next drop's choice, and so a longer prefix.
  while (const int32_t prefix_blocks = LongestCachedPrefix()) Adopt(prefix_blocks);
}

bool Sequence::Reserve(int32_t count) {
  KVKEEP_CHECK(count > 0 && num_computed_tokens_ + count <= StepEnd());
  return ReserveBlocks(count);
}

int32_t Sequence::ReserveDraft(int32_t count) {
  KVKEEP_CHECK(!has_state() && num_remaining_tokens() == 1);
  count = std::min(count, drop_schedule().NextDropAfter(num_computed_tokens_) - num_tokens());
  // A guess is not worth a block that a request has asked to retain.
  const BlockPool& pool = cache_->pool();
  const int64_t bytes = (cache_->layout().BlocksFor(num_tokens() + count) - num_blocks()) *
                        cache_->layout().RowBytes();
  if (bytes <= pool.available_bytes() - pool.retained_bytes() && ReserveBlocks(1 + count)) {
    return count;
  }
  return std::min(count, num_blocks() * block_tokens() - num_tokens());
}

bool Sequence::ReserveBlocks(int32_t count) {
  BlockPool& pool = cache_->pool();
  const Layout& layout = cache_->layout();
  const int32_t first = num_computed_tokens_ / block_tokens();
  const int32_t end = layout.BlocksFor(num_computed_tokens_ + count);
  const bool continues_block = first < num_blocks();

  // Counted first, so that a failure changes nothing. A shared last block needs a copy.
  int64_t bytes = state_.BytesToReserve();
  for (int32_t group = 0; group < num_tables(); ++group) {
    const bool copies = continues_block && pool.holders(tables_[group][first].id()) > 1;
    if (copies) bytes += layout.BlockBytes(group, first);
    for (int32_t index = num_blocks(); index < end; ++index) {
      bytes += layout.BlockBytes(group, index);
    }
  }
  if (bytes > pool.available_bytes()) {
    if (bytes > pool.available_bytes() + state_.BytesFreedByUnpin()) return false;
    Unpin();
  }

  out_of_window_.MakeRoom(pool, bytes);
  for (int32_t group = 0; group < num_tables(); ++group) {
    BlockTable& table = tables_[group];
    if (continues_block) pool.MakeWritable(table[first]);
    for (auto index = static_cast<int32_t>(table.size()); index < end; ++index) {
      table.push_back(pool.Allocate(SizeClassOf(layout, group, index)));
    }
  }
  if (has_state()) ReserveState(count);
  return true;
}

void Sequence::Unreserve() {
  state_.Unreserve();
  for (BlockTable& table : tables_) table.resize(cache_->layout().BlocksFor(num_computed_tokens_));
}

void Sequence::Commit(int32_t count) {
  const int32_t computed = num_computed_tokens_ + count;
  KVKEEP_CHECK(computed <= num_tokens());
  KVKEEP_CHECK(tables_.empty() || computed <= num_blocks() * block_tokens());
  if (computed == num_tokens()) tail_key_.reset();
  const int32_t end = scope_ ? computed / block_tokens() : 0;
  for (int32_t index = num_computed_tokens_ / block_tokens(); index < end; ++index) {
    PublishBlock(index);
  }
  if (has_state()) CommitState(computed);
  AdvanceTo(computed);
}

void Sequence::AddResumePoint(int32_t position) {
  out_of_window_.AddResumePoint(position);
  checkpoint_plan_.Add(position, CheckpointKind::kResumePoint);
}

void Sequence::HoldResumePoints() {
  BlockPool& pool = cache_->pool();
  for (int32_t index = 0; scope_ && index < num_computed_tokens_ / block_tokens(); ++index) {
    for (int32_t group = 0; group < num_tables(); ++group) {
      BlockLease& lease = tables_[group][index];
      if (lease || !out_of_window_.IsWanted(ViewOf(group, index))) continue;
      if (const std::optional<BlockId> id = pool.Find(KeyOf(group, index)))
        lease = pool.Acquire(*id);
    }
  }
}

int32_t Sequence::RetainPrefix(int32_t prompt_tokens, int32_t max_tokens, Instant until) {
  BlockPool& pool = cache_->pool();
  Sequence later = Fork();  // As a request that has yet to compute anything sees it.
  later.Release();
  const int32_t end = std::min(std::min(max_tokens, num_computed_tokens_) / block_tokens(),
                               later.num_reusable_blocks());

  // By index, and then in the order of Release: a checkpoint's last block first.
  std::map<std::pair<int32_t, int32_t>, BlockId, std::greater<>> needed;
  const auto in_pool = [&](const BlockKey& key) { return pool.Find(key).has_value(); };
  std::vector<int32_t> prefixes = {std::min((prompt_tokens - 1) / block_tokens(), end), end};
  // A prompt that parts at a resume point hits only with the checkpoint there.
  for (const auto& [position, kind] : checkpoint_plan_.points()) {
    prefixes.push_back(std::min(position / block_tokens(), end));
  }
  for (int32_t blocks : prefixes) {
    if (has_state()) blocks = later.LongestPrefixUpTo(blocks * block_tokens(), in_pool);
    later.ForEachNeededBlock(blocks, [&](int32_t group, int32_t index, const BlockKey& key) {
      if (const std::optional<BlockId> id = pool.Find(key)) {
        needed[{index, group < num_tables() ? -group : group + 1}] = *id;
      }
    });
  }
  std::vector<BlockId> chain;
  chain.reserve(needed.size());
  for (const auto& [place, id] : needed) chain.push_back(id);
  pool.Retain(chain, until);

  const auto is_retained = [&](const BlockKey& key) {
    const std::optional<BlockId> id = pool.Find(key);
    return id && pool.retained_until(*id) >= until;
  };
  const int32_t retained = has_state() ? later.LongestPrefixUpTo(end * block_tokens(), is_retained)
                                       : later.LongestPrefix(is_retained);
  return std::min(retained, end) * block_tokens();
}

void Sequence::Release() {
  ReleaseState();
  // Last block first, across groups: eviction follows this order, and a tail is useless without
  // its head.
  const BlockPool::ChainRelease chain(cache_->pool());
  while (num_blocks() > 0) {
    for (BlockTable& table : tables_) table.pop_back();
  }
  num_computed_tokens_ = 0;
  out_of_window_.ForgetBlocks();
}

void Sequence::Suspend() {
  if (scope_ && num_remaining_tokens() == 1 && num_computed_tokens_ % block_tokens() != 0) {
    const int32_t index = num_reusable_blocks();
    tail_key_ =
        ChainKey(ParentKey(scope_->root_key, chain_keys_, index, drop_schedule()),
                 tokens().first(num_computed_tokens_).last(num_computed_tokens_ % block_tokens()));
    PublishBlock(index);
    if (CanCheckpoint()) TakeCheckpoint(num_computed_tokens_, CheckpointKind::kReplyEnd);
  }
  Release();
}

void Sequence::Rewind(int32_t num_tokens) {
  Release();
  tokens_.resize(num_tokens);
  drops_.Rewind(num_tokens);
  chain_keys_.resize(std::min<size_t>(chain_keys_.size(), num_tokens / block_tokens()));
  checkpoints_.erase(checkpoints_.upper_bound(num_tokens / block_tokens()), checkpoints_.end());
  tail_key_.reset();
}

void Sequence::LeaveScope() {
  Unpin();
  scope_.reset();
  chain_keys_.clear();
  pending_prompt_.reset();
  tail_key_.reset();
}

Sequence Sequence::Fork() const {
  Sequence fork(*cache_, scope_, {});
  fork.tokens_ = tokens_;
  fork.chain_keys_ = chain_keys_;
  fork.tail_key_ = tail_key_;
  fork.num_computed_tokens_ = num_computed_tokens_;
  fork.drops_ = drops_;
  fork.out_of_window_ = out_of_window_;
  state_.ShareWith(fork.state_);
  fork.checkpoint_plan_ = checkpoint_plan_;
  fork.checkpoints_ = checkpoints_;
  fork.lineage_ = lineage_;
  fork.returned_to_blocks_ = returned_to_blocks_;
  const int32_t blocks = cache_->layout().BlocksFor(num_computed_tokens_);
  for (int32_t group = 0; group < num_tables(); ++group) {
    for (int32_t index = 0; index < blocks; ++index) {
      fork.tables_[group].push_back(tables_[group][index].Share());
    }
  }
  return fork;
}

int32_t Sequence::FirstVisibleBlock(int32_t group, int32_t position) const {
  return cache_->layout().groups()[group].span.FirstVisible(position) / block_tokens();
}

BlockView Sequence::ViewOf(int32_t group, int32_t index) const {
  const int32_t begin = index * block_tokens();
  const AttentionSpan& span = cache_->layout().groups()[group].span;
  return {begin, std::min(FirstBlindTo(span, begin + block_tokens() - 1), drops_.DroppedAt(index))};
}

const Digest& Sequence::ChainKeyOf(int32_t index) const {
  return tail_key_ && index == num_reusable_blocks() ? *tail_key_ : chain_keys_[index];
}

BlockKey Sequence::KeyOf(int32_t group, int32_t index) const {
  return GroupKey(ChainKeyOf(index), group);
}

void Sequence::PublishBlock(int32_t index) {
  for (int32_t group = 0; group < num_tables(); ++group) {
    cache_->pool().Publish(tables_[group][index], KeyOf(group, index), scope_->owner);
  }
}

void Sequence::ExtendKeys() {
  if (scope_) ExtendChain(scope_->root_key, tokens_, block_tokens(), chain_keys_, drop_schedule());
}

// Where a prompt parts from those that are cached, others will too. Full layers show that place
// even when the rest lack the blocks for a hit there.
void Sequence::NoteSharedPrefix() {
  const std::vector<LayerGroup>& groups = cache_->layout().groups();
  const auto sees_all = [](const LayerGroup& group) { return group.span == AttentionSpan{}; };
  if (std::ranges::all_of(groups, sees_all) && !drop_schedule().drops()) return;
  const auto full = std::ranges::find_if(groups, sees_all);
  int32_t blocks = LongestCachedPrefix();
  if (full != groups.end()) {
    const auto group = static_cast<int32_t>(full - groups.begin());
    while (blocks < num_reusable_blocks() && cache_->pool().Find(KeyOf(group, blocks))) ++blocks;
  }
  out_of_window_.AddResumePoint(blocks * block_tokens());
}

void Sequence::Adopt(int32_t prefix_blocks) {
  BlockPool& pool = cache_->pool();
  ReleaseState();
  for (BlockTable& table : tables_) {
    table.resize(num_computed_tokens_ / block_tokens());  // Drops a part-filled block.
    table.resize(prefix_blocks);
  }
  ForEachNeededBlock(prefix_blocks, [&](int32_t group, int32_t index, const BlockKey& key) {
    if (group < num_tables()) tables_[group][index] = pool.Acquire(*pool.Find(key));
  });
  if (has_state()) AdoptState(prefix_blocks);
  AdvanceTo(PrefixTokens(prefix_blocks));
}

// Lets go of what falls out of each span, and of what the drops on the way take.
void Sequence::AdvanceTo(int32_t num_computed_tokens) {
  const int32_t from = std::exchange(num_computed_tokens_, num_computed_tokens);
  if (pending_prompt_ && num_computed_tokens > pending_prompt_->num_blocks() * block_tokens()) {
    pending_prompt_.reset();
  }
  for (int32_t group = 0; group < num_tables(); ++group) {
    const int32_t end = FirstVisibleBlock(group, num_computed_tokens);
    for (int32_t index = FirstVisibleBlock(group, from); index < end; ++index) LetGo(group, index);
  }
  const DropSchedule& schedule = drop_schedule();
  for (int32_t drop = schedule.DropsBy(from); drop < schedule.DropsBy(num_computed_tokens);
       ++drop) {
    if (drops_.known_until() == schedule.PositionOf(drop)) ChooseDrop();
    for (const int32_t index : drops_.BlocksOf(drop)) {
      for (int32_t group = 0; group < num_tables(); ++group) LetGo(group, index);
    }
  }
}

void Sequence::LetGo(int32_t group, int32_t index) {
  BlockLease& lease = tables_[group][index];
  if (lease && scope_) {
    const BlockView view = ViewOf(group, index);
    out_of_window_.Add(KeyOf(group, index), cache_->pool().bytes(lease.id()), view);
    if (out_of_window_.IsWanted(view)) cache_->pool().Expect(lease.id());
  }
  lease.Reset();
}

Digest Sequence::NextDropKey() const {
  return drop_schedule().Mark(chain_keys_[drops_.known_until() / block_tokens() - 1]);
}

// Learns, of the drops among the known tokens, those that need no look at any block.
void Sequence::RecallDrops() {
  while (drops_.known_until() <= num_tokens()) {
    if (!drop_schedule().chooses()) {
      drops_.Add(drops_.Oldest());
      continue;
    }
    if (!scope_) return;
    const std::span<const int32_t> blocks = cache_->drop_memo().Find(NextDropKey());
    if (blocks.empty()) return;
    drops_.Add(blocks);
  }
}

// The sequence has come to its first unknown drop, and holds what that chooses from.
void Sequence::ChooseDrop() {
  RecallDrops();
  if (drops_.known_until() > num_computed_tokens_) return;
  KVKEEP_CHECK(drops_.known_until() == num_computed_tokens_);
  const std::vector<int32_t> blocks = drops_.LowestRated(cache_->rater()(tables_));
  if (scope_) cache_->drop_memo().Add(NextDropKey(), scope_->owner.id, blocks);
  drops_.Add(blocks);
  RecallDrops();
}

}  // namespace kvkeep
