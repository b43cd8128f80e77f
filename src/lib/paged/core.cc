#include "lib/paged/core.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <utility>

namespace kvkeep {
namespace {

tl::unexpected<Error> BadSequence(SequenceId id, std::string_view fault) {
  return Fail(ErrorCode::kInvalidArgument,
              fmt::format("sequence {} {}", static_cast<uint64_t>(id), fault), "id");
}

tl::unexpected<Error> TooManyTokens(std::string_view what, int32_t limit) {
  return Fail(ErrorCode::kContextLengthExceeded,
              fmt::format("a {} may have up to {} tokens", what, limit), "tokens");
}

// The manager plans checkpoints only within the prompt. Past it, the sequence keeps its state
// whenever a step begins at the end of a block, which a long extension would step over.
int32_t ChunkEndOf(const SequenceGroup& kv) {
  const Sequence& sequence = kv.sequence();
  const int32_t tokens = sequence.num_tokens();
  const int32_t last_block_end = tokens - tokens % sequence.block_tokens();
  const bool stops_there = sequence.has_state() && sequence.scope() &&
                           tokens > kv.prompt_tokens() &&
                           last_block_end > sequence.num_computed_tokens();
  return std::min(sequence.ChunkEnd(), stops_there ? last_block_end : tokens);
}

}  // namespace

PagedCore::PagedCore(const ModelInfo& info, const KvManagerOptions& options, Location location,
                     std::unique_ptr<PageDevice> device, TierBackends backends, SimulatedWait wait)
    : location_(location),
      max_tokens_(info.max_model_len),
      clock_(backends.now),
      simulated_wait_(std::move(wait)),
      device_(std::move(device)),
      manager_(info, options, device_->pages(), std::move(backends),
               {.wake = [this] { WakePoller(); }}) {
  if (!simulated_wait_) poller_ = std::jthread(std::bind_front(&PagedCore::RunPoller, this));
}

Result<Allocation> PagedCore::Allocate(std::span<const Token> tokens,
                                       const SequenceOptions& options) {
  if (tokens.empty()) {
    return Fail(ErrorCode::kInvalidArgument, "a sequence needs at least one token", "tokens");
  }
  if (Status fits = CheckFits(std::ssize(tokens)); !fits) return Fail(fits.error());
  Lookup lookup = manager_.StartLookup({.tokens = {tokens.begin(), tokens.end()},
                                        .tenant = options.tenant,
                                        .cache_salt = options.cache_salt,
                                        .resume_points = options.resume_points});
  Lock lock = Enter();
  for (Instant due = lookup.due_at(); now_ < due; due = lookup.due_at()) WaitForTiers(lock, due);
  // Until it has an entry, no other call can name the group, though the mutex is let go.
  const SequenceGroup& kv = manager_.Allocate(next_id_++, std::move(lookup));
  manager_.AdoptCachedPrefix(kv);
  for (manager_.StartLoad(kv); kv.is_loading(); manager_.StartLoad(kv)) WaitForTiers(lock);
  tiers_moved_.notify_all();  // Others may be waiting for the same blocks.

  totals_.prefix_cache_queries += kv.prompt_tokens();
  totals_.prefix_cache_hits += kv.CachedTokens();
  return Allocation{Add(kv), kv.CachedTokens(), kv.RestoredTokens()};
}

Status PagedCore::Extend(SequenceId id, std::span<const Token> tokens) {
  const std::scoped_lock lock(mutex_);
  return FindIdle(id).and_then([&](Entry* entry) -> Status {
    if (entry->kv.sequence().num_tokens() + std::ssize(tokens) > kMaxSequenceTokens) {
      return TooManyTokens("sequence", kMaxSequenceTokens);
    }
    for (const Token token : tokens) manager_.Append(entry->kv, token);
    return {};
  });
}

Result<SequenceId> PagedCore::Fork(SequenceId id) {
  const std::scoped_lock lock(mutex_);
  return FindIdle(id).map(
      [&](Entry* parent) { return Add(manager_.Fork(parent->kv, next_id_++)); });
}

Status PagedCore::Free(SequenceId id) {
  const Lock lock = Enter();
  return Find(id).map([&](Entry* entry) {
    entry->freed = true;
    RemoveIfFreed(*entry);
    Poll();
  });
}

Result<SequenceLength> PagedCore::Length(SequenceId id) {
  const std::scoped_lock lock(mutex_);
  return Find(id).map([](const Entry* entry) {
    const Sequence& sequence = entry->kv.sequence();
    return SequenceLength{sequence.num_tokens(), sequence.num_computed_tokens(),
                          ChunkEndOf(entry->kv)};
  });
}

Result<OpenStep*> PagedCore::BeginStep(std::span<const StepPart> parts, void* stream) {
  const Lock lock = Enter();
  Result<std::vector<GroupChunk>> chunks = ChunksOf(parts);
  if (!chunks) return Fail(chunks.error());
  OpenStep& step = steps_.emplace_back(manager_.layout(), location_, std::move(*chunks), now_);
  for (const GroupChunk& chunk : step.chunks()) EntryOf(chunk).in_step = true;
  const Status ready =
      Reserve(step.chunks()).and_then([&] { return step.Prepare(manager_, *device_, stream); });
  if (!ready) {
    for (const GroupChunk& chunk : step.chunks()) {
      manager_.Unreserve(*chunk.group);
      EntryOf(chunk).in_step = false;
    }
    steps_.pop_back();
    return Fail(ready.error());
  }
  return &step;
}

void PagedCore::EndStep(OpenStep& step, std::span<const Status> statuses) {
  const Lock lock = Enter();
  if (!statuses.empty()) manager_.ObserveStep(step.rows(), now_ - step.began_at());
  const std::vector<GroupChunk> chunks(step.chunks().begin(), step.chunks().end());
  // First, so that a device has ordered its kernels before any page is published or freed.
  steps_.remove_if([&](const OpenStep& other) { return &other == &step; });
  for (size_t index = 0; index < chunks.size(); ++index) {
    Entry& entry = EntryOf(chunks[index]);
    if (index < statuses.size() && statuses[index]) {
      Commit(chunks[index]);
    } else {
      manager_.Unreserve(entry.kv);
    }
    entry.in_step = false;
    RemoveIfFreed(entry);
  }
  Poll();
}

Status PagedCore::Flush(std::chrono::milliseconds timeout) {
  Lock lock = Enter();
  const Instant until = now_ + std::min<std::chrono::milliseconds>(timeout, std::chrono::years(1));
  while (true) {
    PagedCacheStats stats;
    manager_.FillStats(stats);
    const auto behind = std::ranges::find_if(stats.tiers, [](const TierStats& tier) {
      return tier.pending_blocks > 0 || tier.pending_erasures > 0;
    });
    if (behind == stats.tiers.end()) return {};
    if (now_ >= until && behind->pending_erasures > 0) {
      return Fail(ErrorCode::kUnavailable,
                  fmt::format("the {} tier has not finished an erasure", behind->name));
    }
    if (now_ >= until) {
      return Fail(ErrorCode::kUnavailable, fmt::format("the {} tier still lacks {} blocks",
                                                       behind->name, behind->pending_blocks));
    }
    WaitForTiers(lock, until);
  }
}

Result<ErasureReport> PagedCore::Erase(const std::string& tenant) {
  std::optional<ErasureReport> report;  // Set under the mutex, by whichever thread polls.
  manager_.Erase(tenant, [&](const ErasureReport& done) { report = done; });
  Lock lock = Enter();
  while (!report) WaitForTiers(lock);
  return *report;
}

Status PagedCore::ResetPrefixCache() {
  const Lock lock = Enter();
  manager_.ResetPrefixCache();
  return {};
}

Result<PagedCacheStats> PagedCore::stats() {
  const Lock lock = Enter();
  PagedCacheStats stats = totals_;
  stats.sequences = static_cast<int32_t>(entries_.size());
  manager_.FillStats(stats);
  return stats;
}

Status PagedCore::CheckInvariants() {
  const std::scoped_lock lock(mutex_);
  manager_.pool().CheckInvariants();
  return {};
}

Result<PagedCore::Entry*> PagedCore::Find(SequenceId id) {
  const auto entry = entries_.find(id);
  if (entry == entries_.end() || entry->second.freed) {
    return BadSequence(id, "has been freed, or was never allocated");
  }
  return &entry->second;
}

Result<PagedCore::Entry*> PagedCore::FindIdle(SequenceId id) {
  Result<Entry*> entry = Find(id);
  if (entry && (*entry)->in_step) return BadSequence(id, "is in a step that has not ended");
  return entry;
}

SequenceId PagedCore::Add(const SequenceGroup& kv) {
  return entries_.emplace(SequenceId{kv.id()}, Entry{kv}).first->first;
}

// Kernels may be using the pages of a sequence that is in a step.
void PagedCore::RemoveIfFreed(const Entry& entry) {
  if (!entry.freed || entry.in_step) return;
  const SequenceId id{entry.kv.id()};
  manager_.Free(entry.kv);
  entries_.erase(id);
}

Result<std::vector<GroupChunk>> PagedCore::ChunksOf(std::span<const StepPart> parts) {
  if (parts.empty()) {
    return Fail(ErrorCode::kInvalidArgument, "a step needs at least one sequence", "parts");
  }
  std::vector<GroupChunk> chunks;
  std::set<SequenceId> seen;
  int64_t rows = 0;
  for (const auto& [id, tokens] : parts) {
    const Result<Entry*> entry = FindIdle(id);
    if (!entry) return Fail(entry.error());
    if (!seen.insert(id).second) return BadSequence(id, "is in the step twice");
    const Sequence& sequence = (*entry)->kv.sequence();
    const int32_t remaining = sequence.num_remaining_tokens();
    if (remaining == 0) return BadSequence(id, "has no token to compute: extend it first");
    if (tokens < 0 || tokens > remaining) {
      return BadSequence(id, fmt::format("has {} tokens to compute, not {}", remaining, tokens));
    }
    const int32_t first = sequence.num_computed_tokens();
    const int32_t end = tokens == 0 ? ChunkEndOf((*entry)->kv) : first + tokens;
    chunks.push_back({&(*entry)->kv, end - first});
    rows += end - first;
    if (Status fits = CheckFits(end); !fits) return Fail(fits.error());
  }
  if (rows > kMaxSequenceTokens) return TooManyTokens("step", kMaxSequenceTokens);
  return chunks;
}

Status PagedCore::Reserve(std::span<const GroupChunk> chunks) {
  const int64_t held_bytes = manager_.pool().held_bytes();
  for (const GroupChunk& chunk : chunks) {
    if (manager_.Reserve(*chunk.group, chunk.tokens)) continue;
    // Between steps a sequence keeps its second state, only to spare clearing one at each.
    for (const auto& [id, entry] : entries_) {
      if (!entry.in_step) manager_.Unreserve(entry.kv);
    }
    if (manager_.Reserve(*chunk.group, chunk.tokens)) continue;
    return Fail(ErrorCode::kOverloaded,
                fmt::format("the KV cache has no room for the step: sequences hold {} of its {} "
                            "bytes. Free one, take fewer tokens, or raise kv_cache_bytes",
                            held_bytes, manager_.pool().capacity_bytes()));
  }
  return {};
}

void PagedCore::Commit(const GroupChunk& chunk) {
  const SequenceGroup& kv = *chunk.group;
  const int32_t prompt_left = kv.prompt_tokens() - kv.sequence().num_computed_tokens();
  totals_.computed_tokens += chunk.tokens;
  manager_.Commit(kv, chunk.tokens);
  if (prompt_left > 0 && prompt_left <= chunk.tokens) manager_.RecordPrefill(kv);
}

// Fails if a sequence of so many tokens would find no room even with the pool to itself.
Status PagedCore::CheckFits(int64_t tokens) const {
  if (tokens <= max_tokens_) return {};
  if (tokens > kMaxSequenceTokens) return TooManyTokens("sequence", max_tokens_);
  const int64_t bytes = PagedBytesFor(manager_.layout(), static_cast<int32_t>(tokens));
  if (bytes <= manager_.pool().capacity_bytes()) return TooManyTokens("sequence", max_tokens_);
  return Fail(ErrorCode::kContextLengthExceeded,
              fmt::format("a sequence of {} tokens needs {} bytes, but kv_cache_bytes is {}",
                          tokens, bytes, manager_.pool().capacity_bytes()),
              "tokens");
}

PagedCore::Lock PagedCore::Enter() {
  Lock lock(mutex_);
  Poll();
  return lock;
}

void PagedCore::Poll() {
  now_ = clock_();
  manager_.set_time(now_);
  manager_.Poll();
  manager_.ReportErasures();
}

// Only with a slow tier, and then there is always a deadline.
void PagedCore::WaitForTiers(Lock& lock, Instant until) {
  until = std::min(until, manager_.NextDeadline(now_));
  if (simulated_wait_) {
    lock.unlock();
    simulated_wait_(until);
    lock.lock();
  } else {
    tiers_moved_.wait_until(lock, until);
  }
  Poll();
}

void PagedCore::WakePoller() {
  const std::scoped_lock lock(poller_mutex_);
  poll_requested_ = true;
  poller_woken_.notify_one();
}

void PagedCore::RunPoller(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    Lock lock = Enter();
    const Instant until = std::min(manager_.NextDeadline(now_), now_ + kMaxDuration);
    lock.unlock();
    tiers_moved_.notify_all();
    Lock sleep(poller_mutex_);
    poller_woken_.wait_until(sleep, stop, until,
                             [this] { return std::exchange(poll_requested_, false); });
  }
}

}  // namespace kvkeep
