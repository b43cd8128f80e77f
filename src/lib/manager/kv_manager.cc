#include "lib/manager/kv_manager.h"

#include <algorithm>
#include <utility>

#include "lib/base/check.h"
#include "lib/events/event_feed.h"

namespace kvkeep {

KvManager::KvManager(const ModelInfo& info, const KvManagerOptions& options, Pages& pages,
                     TierBackends backends, Hooks hooks)
    : hooks_(std::move(hooks)),
      ttl_(options.cache_ttl),
      pages_(pages),
      cache_(info.layout, options.kv_cache_bytes, pages, MakeLruPolicy(),
             {options.checkpoint_rule, options.steps_can_abort}),
      tiers_(options, backends, cache_, pages, hooks_.wake,
             [this](std::shared_ptr<const Owner> owner) { PostErasure({{std::move(owner)}}); }),
      eviction_(info, options, backends, cache_, tiers_),
      eraser_(tiers_.context(), {tiers_.slow().begin(), tiers_.slow().end()},
              tiers_.ram() ? std::vector<std::string>{"pool", "ram"}
                           : std::vector<std::string>{"pool"}),
      lookups_(info, options, tiers_, backends),
      restorer_(cache_, pages, tiers_),
      explainer_(options, layout(), tiers_),
      score_memo_(options.history.prompt_bytes) {
  cache_.set_rater([this](std::span<const BlockTable> tables) {
    return hooks_.rate_blocks(StepViews().BuildTables(tables, pool(), pages_));
  });
  restorer_.PrefaultPool();
  if (options.kv_event_sink == nullptr) return;
  events_ = std::make_unique<EventFeed>(
      *options.kv_event_sink,
      EventFeed::Sources{.cache = cache_,
                         .ram = tiers_.ram() ? &tiers_.ram()->pool() : nullptr,
                         .disk = tiers_.disk(),
                         .keyring = tiers_.keyring()},
      lookups_.model_key());
}

KvManager::~KvManager() {
  ApplyErasures();  // First, so that nothing which is erased is written out.
  while (!groups_.empty()) Free(groups_.begin()->second);
  eraser_.FinishAtExit();
  tiers_.FlushAtExit();
  events_.reset();
  eraser_.ReportDue(Instant::max());
}

Lookup KvManager::StartLookup(PrefixQuery query, Recency recency) {
  return lookups_.Start(std::move(query), recency);
}

const SequenceGroup& KvManager::Allocate(uint64_t id, Lookup lookup) {
  TierState state = lookups_.Finish(lookup, now_);
  Sequence sequence = MakeSequence(lookup, state);
  const auto [entry, is_new] = groups_.try_emplace(id, id, std::move(sequence), std::move(state));
  KVKEEP_CHECK(is_new);
  SequenceGroup& group = entry->second;
  if (layout().has_state() && group.sequence().scope()) AnnouncePrompt(group);
  // What is cached in an unconfirmed period soon stops hitting, with no block's removal to say so.
  if (events_ && !group.tier_state().unconfirmed_period) {
    events_->Begin(id, group.tier_state().owner, lookup.query.cache_salt);
    events_->Follow(id, group.branches());
  }
  eviction_.Begin(group, now_);
  // A tier may have lost blocks that the pool still has, or been away when they were computed.
  tiers_.QueueWrites(group.tier_state(), group.sequence().chain_keys(), 0);
  tiers_.Touch(group);
  return group;
}

Explanation KvManager::Explain(Lookup lookup) {
  const TierState state = lookups_.Finish(lookup, now_);
  return explainer_.Explain(MakeSequence(lookup, state), state);
}

void KvManager::AdoptCachedPrefix(const SequenceGroup& group) {
  Mutable(group).sequence().AdoptCachedPrefix();
}

void KvManager::StartLoad(const SequenceGroup& group) {
  if (!tiers_.empty()) restorer_.Start(Mutable(group), now_);
}

void KvManager::WantLogitsFrom(const SequenceGroup& group, int32_t position) {
  SequenceGroup& own = Mutable(group);
  if (group.sequence().logits_from() == kNever && position != kNever) {
    own.tier_state().unscored_hit =
        explainer_.Explain(group.sequence(), group.tier_state()).cached_tokens;
  }
  own.sequence().set_logits_from(position);
}

void KvManager::Append(const SequenceGroup& group, Token token) {
  Mutable(group).sequence().Append(token);
}

bool KvManager::Reserve(const SequenceGroup& group, int32_t count) {
  return std::ranges::all_of(Mutable(group).branches(), [&](Sequence& branch) {
    return branch.Reserve(count) || (restorer_.EndRaces(now_) && branch.Reserve(count));
  });
}

int32_t KvManager::ReserveDraft(const SequenceGroup& group, int32_t count) {
  return Mutable(group).sequence().ReserveDraft(count);
}

void KvManager::Unreserve(const SequenceGroup& group) {
  for (Sequence& branch : Mutable(group).branches()) branch.Unreserve();
}

std::span<const StepSequence> KvManager::MapPages(std::span<const GroupChunk> chunks,
                                                  StepViews& views) const {
  return views.Build(chunks, pool(), pages_);
}

int32_t KvManager::Commit(const SequenceGroup& group, int32_t count) {
  SequenceGroup& own = Mutable(group);
  const int32_t first = group.sequence().num_computed_tokens() / layout().block_tokens();
  // First: a beam search that resumes gives up some branches as soon as they are committed.
  if (events_) events_->Follow(group.id(), group.branches());
  const int32_t recomputed = own.Commit(count);
  const std::span<const Digest> keys = group.sequence().chain_keys();
  if (keys.empty()) return recomputed;
  // Of a beam search, only the first branch goes to the tiers.
  const int32_t filled = group.sequence().num_computed_tokens() / layout().block_tokens() - first;
  tiers_.QueueWrites(own.tier_state(), keys.subspan(first, filled), first);
  if (filled > 1) tiers_.Touch(group);
  return recomputed;
}

const SequenceGroup& KvManager::Fork(const SequenceGroup& parent, uint64_t id) {
  const auto [entry, is_new] = groups_.emplace(id, parent.Fork(id));
  KVKEEP_CHECK(is_new);
  if (events_) events_->Fork(parent.id(), id);
  return entry->second;
}

void KvManager::ForkBranches(const SequenceGroup& group, std::vector<Branch> next) {
  Mutable(group).ForkBranches(std::move(next));
}

// A swap is mostly done before it starts, since full blocks are written behind. The rest is queued
// now, before anything can evict it.
void KvManager::SwapOut(const SequenceGroup& group) {
  SequenceGroup& own = Mutable(group);
  CheckpointEnd(own);
  own.Suspend();
  restorer_.Abandon(own);
  TierState& state = own.tier_state();
  state.wait_budget = tiers_.timeout();
  state.stuck_at_tokens.reset();
  state.next_search_tokens = 0;
  state.swapped_out = true;
  const std::span<const Digest> keys = group.sequence().chain_keys();
  tiers_.QueueWrites(state, keys, 0);
  if (const std::optional<Digest>& tail = group.sequence().tail_key()) {
    tiers_.QueueWrites(state, {&*tail, 1}, std::ssize(keys));
  }
  eviction_.Suspend(own, now_);
}

int32_t KvManager::Retain(const SequenceGroup& group, const CacheRetention& retention) {
  if (retention.time.count() <= 0 || retention.tokens <= 0) return 0;
  CheckpointEnd(Mutable(group));
  Mutable(group).tier_state().retained_tokens = retention.tokens;
  return Mutable(group).sequence().RetainPrefix(group.prompt_tokens(), retention.tokens,
                                                now_ + std::min(retention.time, kMaxDuration));
}

void KvManager::Free(const SequenceGroup& group, ReplyEnding ending) {
  SequenceGroup& own = Mutable(group);
  CheckpointEnd(own);
  explainer_.Record(group, now_);
  restorer_.Abandon(own);
  eviction_.End(own, ending, now_);
  tiers_.Touch(group);
  lookups_.Renew(group);
  own.sequence().HoldResumePoints();
  if (events_) events_->End(group.id());
  groups_.erase(group.id());
}

void KvManager::Erase(const std::optional<std::string>& tenant, Eraser::Callback done) {
  PostErasure({eraser_.ReplaceSecrets(tenant), std::move(done)});
}

uint64_t KvManager::ErasureEpoch(std::string_view tenant) const {
  return tiers_.keyring().EpochOf(tiers_.keyring().NameOf(tenant));
}

void KvManager::ResetPrefixCache() {
  cache_.pool().DropAll();
  restorer_.ClearUnfilled();
  pages_.Wipe();
  cache_.drop_memo().ForgetAll();
  score_memo_.ForgetAll();
  if (RamStore* ram = tiers_.ram()) ram->pool().DropAll();
  explainer_.history().Clear();
  if (events_) events_->NoteReset();
}

void KvManager::set_time(Instant now) {
  now_ = now;
  cache_.pool().set_time(now);
}

void KvManager::Poll() {
  ApplyErasures();  // First, so that no load publishes, and no write takes, an erased block.
  restorer_.FinishDue(now_);
  const Instant cutoff = ttl_.count() > 0 ? now_ - ttl_ : Instant::min();
  cache_.pool().Trim(cutoff);
  pages_.Flush();
  tiers_.Poll(now_, cutoff);
  eviction_.Poll(now_);
  explainer_.history().Expire(now_);
  score_memo_.ForgetUnusedSince(cutoff);
}

void KvManager::PublishEvents() {
  if (events_) events_->Flush(now_);
}

Instant KvManager::NextDeadline(Instant now) const {
  // With no store, and nothing that time can end, the owner may sleep until it is woken.
  if (tiers_.slow().empty() && ttl_.count() == 0 && pool().retained_bytes() == 0) {
    return Instant::max();
  }
  return std::min({tiers_.NextDeadline(now), restorer_.NextDeadline(now), eraser_.NextDeadline()});
}

// Takes the prompt out of the look-up.
Sequence KvManager::MakeSequence(Lookup& lookup, const TierState& state) {
  // A prompt that was received before an erasure must leave nothing behind after it.
  const bool erased = eraser_.ErasedSince(lookup.tenant_name, lookup.received_at);
  PrefixQuery& query = lookup.query;
  Sequence sequence(cache_, erased ? std::nullopt : lookups_.ScopeOf(state, query.cache_salt),
                    std::move(query.tokens), query.schedule);
  for (const int32_t position : query.resume_points) sequence.AddResumePoint(position);
  return sequence;
}

// The history knows where the prompt parts from earlier ones even when nothing of those is left.
// Attention blocks also show it for those of another server, or from before a restart.
void KvManager::AnnouncePrompt(SequenceGroup& group) {
  Sequence& sequence = group.sequence();
  const int32_t attention_blocks = explainer_.AttentionPrefix(sequence, group.tier_state());
  group.tier_state().attention_blocks = attention_blocks;
  PromptHistory::SharedPrefix shared = explainer_.history().FindSharedPrefix(sequence);
  if (!layout().groups().empty() && attention_blocks > shared.blocks) {
    shared = {.blocks = attention_blocks, .parts = true};
  }
  sequence.AnnouncePrompt(shared.parts ? shared.blocks : 0);
}

void KvManager::CheckpointEnd(SequenceGroup& group) {
  if (const std::optional<int32_t> index = group.sequence().CheckpointEnd()) {
    tiers_.QueueWrites(group.tier_state(), group.sequence().chain_keys().subspan(*index, 1),
                       *index);
  }
}

void KvManager::PostErasure(PendingErasure erasure) {
  std::unique_lock lock(erasures_mutex_);
  erasures_.push_back(std::move(erasure));
  lock.unlock();
  hooks_.wake();
}

void KvManager::ApplyErasures() {
  std::unique_lock lock(erasures_mutex_);
  std::vector<PendingErasure> erasures = std::exchange(erasures_, {});
  lock.unlock();
  for (auto& [retired, done] : erasures) {
    for (const auto& owner : retired) DropOwner(*owner);
    if (done) eraser_.Watch(std::move(done), now_);
  }
}

// Its groups go on with the blocks that they hold, but publish no more.
void KvManager::DropOwner(const Owner& owner) {
  for (auto& [id, group] : groups_) {
    if (group.tier_state().owner.get() != &owner) continue;
    restorer_.Abandon(group);
    for (Sequence& branch : group.branches()) branch.LeaveScope();
  }
  const uint32_t owner_id = owner.cache_owner().id;
  cache_.pool().DropOwner(owner_id);
  restorer_.ClearUnfilled();
  pages_.Wipe();
  cache_.drop_memo().ForgetOwner(owner_id);
  score_memo_.ForgetOwner(owner_id);
  if (RamStore* ram = tiers_.ram()) ram->pool().DropOwner(owner_id);
  explainer_.history().Forget(owner_id);
  if (events_) events_->Forget(owner);
  eraser_.DeleteFromStores(owner.tag());
}

}  // namespace kvkeep
