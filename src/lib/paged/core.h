// All that a PagedCache has until it closes: the pool, the tiers and the sequences. Thread-safe.
//
// A mutex stands in for the engine's thread, and kernels run outside it. A thread of its own keeps
// the tiers moving between calls.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include "kvkeep/paged_cache.h"
#include "lib/engine/mailbox.h"
#include "lib/manager/tiering.h"
#include "lib/paged/open_step.h"
#include "lib/paged/page_device.h"

namespace kvkeep {

class PagedCore {
 public:
  PagedCore(const ModelInfo& info, const EngineOptions& options, Location location,
            std::unique_ptr<PageDevice> device, TierBackends backends);
  ~PagedCore();

  // As in PagedCache.
  Result<Allocation> Allocate(std::span<const Token> tokens, const SequenceOptions& options);
  Status Extend(SequenceId id, std::span<const Token> tokens);
  Result<SequenceId> Fork(SequenceId id);
  Status Free(SequenceId id);
  Result<SequenceLength> Length(SequenceId id);
  Status Flush(std::chrono::milliseconds timeout);
  ErasureReport Erase(const std::string& tenant);
  void ResetPrefixCache();
  PagedCacheStats stats();

  // The step is the caller's to use until EndStep, or until this is destroyed.
  Result<OpenStep*> BeginStep(std::span<const StepPart> parts, void* stream);
  // Commits the chunks whose entry of `statuses` is no error. Without any, it aborts.
  void EndStep(OpenStep& step, std::span<const Status> statuses = {});

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Entry {
    Job job;
    bool loading = false;  // Allocate has not returned yet.
    bool in_step = false;
    bool freed = false;  // And goes when its step ends.
  };

  Result<Entry*> Find(SequenceId id);
  Result<Entry*> FindIdle(SequenceId id);
  Entry& Add(Job job);
  void Remove(Entry& entry);
  Entry& EntryOf(const Job& job) { return entries_.at(static_cast<SequenceId>(job.id())); }

  Result<std::vector<Chunk>> ChunksOf(std::span<const StepPart> parts);
  Status Reserve(std::span<const Chunk> chunks);
  Status CheckFits(int64_t tokens) const;

  // Takes the mutex, and brings pool and tiers up to the present.
  Lock Enter();
  void Advance();
  void WaitForTiers(Lock& lock, Instant until = Instant::max());
  void KeepHouse(const std::stop_token& stop);

  const Location location_;
  const int32_t max_tokens_;  // Of a sequence.
  std::mutex mutex_;
  std::condition_variable tiers_moved_;
  Mailbox mailbox_{0};  // Only for what the tiers' threads have to say.
  const std::unique_ptr<PageDevice> device_;
  KvCache cache_;
  Tiering tiering_;
  std::map<SequenceId, Entry> entries_;
  std::list<OpenStep> steps_;
  uint64_t next_id_ = 1;
  PagedCacheStats totals_;
  Instant now_;
  std::jthread housekeeper_;
};

}  // namespace kvkeep
