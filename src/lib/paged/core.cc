#include "lib/paged/core.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <optional>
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

}  // namespace

PagedCore::PagedCore(const ModelInfo& info, const EngineOptions& options, Location location,
                     std::unique_ptr<PageDevice> device, TierBackends backends)
    : location_(location),
      max_tokens_(info.max_model_len),
      device_(std::move(device)),
      cache_(info.layout, options.kv_cache_bytes, device_->pages()),
      tiering_(info, options, std::move(backends), cache_, device_->pages(),
               {.wake = [this] { mailbox_.Wake(); },
                .on_retire =
                    [this](const std::shared_ptr<const Owner>& owner) {
                      mailbox_.Post([this, owner] { tiering_.Retire(*owner); });
                    }}),
      housekeeper_([this](const std::stop_token& stop) { KeepHouse(stop); }) {}

PagedCore::~PagedCore() {
  housekeeper_.request_stop();
  housekeeper_.join();
  Advance();
  steps_.clear();
  while (!entries_.empty()) Remove(entries_.begin()->second);
}

Result<Allocation> PagedCore::Allocate(std::span<const Token> tokens,
                                       const SequenceOptions& options) {
  if (tokens.empty()) {
    return Fail(ErrorCode::kInvalidArgument, "a sequence needs at least one token", "tokens");
  }
  if (Status fits = CheckFits(std::ssize(tokens)); !fits) return Fail(fits.error());
  Request request{.prompt = {tokens.begin(), tokens.end()},
                  .tenant = options.tenant,
                  .cache_salt = options.cache_salt};
  Lookups& lookups = tiering_.lookups();
  Lookup lookup = lookups.Start(request);

  Lock lock = Enter();
  for (Instant due = lookups.DueAt(lookup); now_ < due; due = lookups.DueAt(lookup)) {
    WaitForTiers(lock, due);
  }
  lookups.Finish(lookup, now_);
  Entry& entry = Add(
      {{.id = RequestId{next_id_++}, .tenant = options.tenant, .arrived_at = now_},
       Sequence(cache_, lookups.ScopeOf(lookup, options.cache_salt), std::move(request.prompt))});
  Job& job = entry.job;
  tiering_.Add(job, std::move(lookup));
  job.sequence().AdoptCachedPrefix();

  entry.loading = true;
  const std::array loading = {&job};
  for (tiering_.StartLoads(loading, now_); job.loading_bytes();
       tiering_.StartLoads(loading, now_)) {
    WaitForTiers(lock);
  }
  entry.loading = false;
  tiers_moved_.notify_all();  // Others may be waiting for the same blocks.

  totals_.prefix_cache_queries += job.prompt_tokens();
  totals_.prefix_cache_hits += job.sequence().num_computed_tokens();
  return Allocation{.id = static_cast<SequenceId>(job.id()),
                    .cached_tokens = job.sequence().num_computed_tokens(),
                    .restored_tokens = tiering_.RestoredTokens(job)};
}

Status PagedCore::Extend(SequenceId id, std::span<const Token> tokens) {
  const std::scoped_lock lock(mutex_);
  return FindIdle(id).and_then([&](Entry* entry) -> Status {
    Sequence& sequence = entry->job.sequence();
    if (sequence.num_tokens() + std::ssize(tokens) > kMaxSequenceTokens) {
      return TooManyTokens("sequence", kMaxSequenceTokens);
    }
    for (const Token token : tokens) sequence.Append(token);
    return {};
  });
}

Result<SequenceId> PagedCore::Fork(SequenceId id) {
  const std::scoped_lock lock(mutex_);
  return FindIdle(id).map([&](Entry* parent) {
    Job& fork = Add(parent->job.Fork(RequestId{next_id_++})).job;
    tiering_.AddFork(parent->job, fork);
    return static_cast<SequenceId>(fork.id());
  });
}

Status PagedCore::Free(SequenceId id) {
  const Lock lock = Enter();
  return Find(id).map([&](Entry* entry) {
    entry->freed = true;
    if (!entry->in_step) Remove(*entry);
    Advance();
  });
}

Result<SequenceLength> PagedCore::Length(SequenceId id) {
  const std::scoped_lock lock(mutex_);
  return Find(id).map([](const Entry* entry) {
    const Sequence& sequence = entry->job.sequence();
    return SequenceLength{sequence.num_tokens(), sequence.num_computed_tokens()};
  });
}

Result<OpenStep*> PagedCore::BeginStep(std::span<const StepPart> parts, void* stream) {
  const Lock lock = Enter();
  Result<std::vector<Chunk>> chunks = ChunksOf(parts);
  if (!chunks) return Fail(chunks.error());
  OpenStep& step = steps_.emplace_back(cache_.layout(), location_, std::move(*chunks), now_);
  const Status ready = Reserve(step.chunks()).and_then([&] {
    return step.Prepare(cache_.pool(), *device_, stream);
  });
  if (!ready) {
    for (const Chunk& chunk : step.chunks()) chunk.job->sequence().Unreserve();
    steps_.pop_back();
    return Fail(ready.error());
  }
  for (const Chunk& chunk : step.chunks()) EntryOf(*chunk.job).in_step = true;
  return &step;
}

void PagedCore::EndStep(OpenStep& step, std::span<const Status> statuses) {
  const Lock lock = Enter();
  if (!statuses.empty()) tiering_.ObserveStep(step.rows(), now_ - step.began_at());
  const std::vector<Chunk> chunks(step.chunks().begin(), step.chunks().end());
  steps_.remove_if([&](const OpenStep& other) { return &other == &step; });
  for (size_t index = 0; index < chunks.size(); ++index) {
    const auto& [job, tokens] = chunks[index];
    if (index < statuses.size() && statuses[index]) {
      totals_.computed_tokens += tokens;
      const int32_t first = job->sequence().num_computed_tokens();
      job->Commit(tokens, now_);
      tiering_.OnComputed(*job, first);
    } else {
      job->sequence().Unreserve();
    }
    Entry& entry = EntryOf(*job);
    entry.in_step = false;
    if (entry.freed) Remove(entry);
  }
  Advance();
}

Status PagedCore::Flush(std::chrono::milliseconds timeout) {
  Lock lock = Enter();
  const Instant until = now_ + std::min<std::chrono::milliseconds>(timeout, std::chrono::years(1));
  while (true) {
    const std::vector<TierStats> tiers = tiering_.stats();
    const auto behind = std::ranges::find_if(tiers, [](const TierStats& tier) {
      return tier.pending_blocks > 0 || tier.pending_erasures > 0;
    });
    if (behind == tiers.end()) return {};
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

ErasureReport PagedCore::Erase(const std::string& tenant) {
  const auto retired = tiering_.ReplaceSecrets(tenant);
  Lock lock = Enter();
  for (const auto& owner : retired) tiering_.Retire(*owner);
  tiers_moved_.notify_all();  // The tenant's loads are abandoned.
  std::optional<ErasureReport> report;
  tiering_.erasures().Watch([&](const ErasureReport& done) { report = done; }, now_);
  for (Advance(); !report;) WaitForTiers(lock);
  return *report;
}

void PagedCore::ResetPrefixCache() {
  const Lock lock = Enter();
  tiering_.ResetMemory();
}

PagedCacheStats PagedCore::stats() {
  const Lock lock = Enter();
  PagedCacheStats stats = totals_;
  stats.sequences = static_cast<int32_t>(entries_.size());
  stats.capacity_bytes = cache_.pool().capacity_bytes();
  stats.free_bytes = cache_.pool().free_bytes();
  stats.cached_bytes = cache_.pool().cached_bytes();
  stats.held_bytes = cache_.pool().held_bytes();
  stats.tiers = tiering_.stats();
  return stats;
}

Result<PagedCore::Entry*> PagedCore::Find(SequenceId id) {
  const auto entry = entries_.find(id);
  if (entry == entries_.end() || entry->second.loading || entry->second.freed) {
    return BadSequence(id, "has been freed, or was never allocated");
  }
  return &entry->second;
}

Result<PagedCore::Entry*> PagedCore::FindIdle(SequenceId id) {
  Result<Entry*> entry = Find(id);
  if (entry && (*entry)->in_step) return BadSequence(id, "is in a step that has not ended");
  return entry;
}

PagedCore::Entry& PagedCore::Add(Job job) {
  const auto id = static_cast<SequenceId>(job.id());
  return entries_.emplace(id, Entry{std::move(job)}).first->second;
}

void PagedCore::Remove(Entry& entry) {
  tiering_.Remove(entry.job);
  entries_.erase(static_cast<SequenceId>(entry.job.id()));
}

Result<std::vector<Chunk>> PagedCore::ChunksOf(std::span<const StepPart> parts) {
  if (parts.empty()) {
    return Fail(ErrorCode::kInvalidArgument, "a step needs at least one sequence", "parts");
  }
  std::vector<Chunk> chunks;
  std::set<SequenceId> seen;
  int64_t rows = 0;
  for (const auto& [id, tokens] : parts) {
    const Result<Entry*> entry = FindIdle(id);
    if (!entry) return Fail(entry.error());
    if (!seen.insert(id).second) return BadSequence(id, "is in the step twice");
    const int32_t remaining = (*entry)->job.sequence().num_remaining_tokens();
    if (remaining == 0) return BadSequence(id, "has no token to compute: extend it first");
    if (tokens < 0 || tokens > remaining) {
      return BadSequence(id, fmt::format("has {} tokens to compute, not {}", remaining, tokens));
    }
    chunks.push_back({&(*entry)->job, tokens == 0 ? remaining : tokens});
    rows += chunks.back().tokens;
    const int32_t end = (*entry)->job.sequence().num_computed_tokens() + chunks.back().tokens;
    if (Status fits = CheckFits(end); !fits) return Fail(fits.error());
  }
  if (rows > kMaxSequenceTokens) return TooManyTokens("step", kMaxSequenceTokens);
  return chunks;
}

Status PagedCore::Reserve(std::span<const Chunk> chunks) {
  const int64_t held_bytes = cache_.pool().held_bytes();
  for (const auto& [job, tokens] : chunks) {
    if (job->Reserve(tokens)) continue;
    return Fail(ErrorCode::kOverloaded,
                fmt::format("the KV cache has no room for the step: sequences hold {} of its {} "
                            "bytes. Free one, take fewer tokens, or raise kv_cache_bytes",
                            held_bytes, cache_.pool().capacity_bytes()));
  }
  return {};
}

// Fails if a sequence of so many tokens would find no room even with the pool to itself.
Status PagedCore::CheckFits(int64_t tokens) const {
  if (tokens <= max_tokens_) return {};
  if (tokens > kMaxSequenceTokens) return TooManyTokens("sequence", max_tokens_);
  const int64_t bytes = cache_.layout().PeakBytes(static_cast<int32_t>(tokens), 1);
  if (bytes <= cache_.pool().capacity_bytes()) return TooManyTokens("sequence", max_tokens_);
  return Fail(ErrorCode::kContextLengthExceeded,
              fmt::format("a sequence of {} tokens needs {} bytes, but kv_cache_bytes is {}",
                          tokens, bytes, cache_.pool().capacity_bytes()),
              "tokens");
}

PagedCore::Lock PagedCore::Enter() {
  Lock lock(mutex_);
  Advance();
  return lock;
}

void PagedCore::Advance() {
  now_ = std::chrono::steady_clock::now();
  cache_.pool().set_time(now_);
  tiering_.BeginStep(now_);
  tiering_.erasures().ReportDue(now_);
}

// Only with a slow tier, and then there is always a deadline.
void PagedCore::WaitForTiers(Lock& lock, Instant until) {
  tiers_moved_.wait_until(lock, std::min(until, tiering_.NextDeadline(now_).value()));
  Advance();
}

void PagedCore::KeepHouse(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    Lock lock(mutex_);
    for (const auto& command : mailbox_.Take(now_).commands) command();
    Advance();
    const std::optional<Instant> until = tiering_.NextDeadline(now_);
    lock.unlock();
    tiers_moved_.notify_all();
    mailbox_.WaitForMail(stop, until);
  }
}

}  // namespace kvkeep
