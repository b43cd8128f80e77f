// All that a PagedCache has until it closes: a KvManager, the device that its pages lie on, and the
// rules for which calls a sequence may take. Thread-safe.
//
// Whoever holds the mutex is the manager's owner, and kernels run outside it. A thread of its own
// polls the manager between calls.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include "kvkeep/paged_cache.h"
#include "lib/manager/kv_manager.h"
#include "lib/paged/open_step.h"
#include "lib/paged/page_device.h"

namespace kvkeep {

// Lets a simulated clock run, up to a time at most, and the I/O that is due by it. Other calls may
// be made on the cache meanwhile, as they may during a real wait.
using SimulatedWait = std::function<void(Instant until)>;

// Makes a cache on tiers and a clock of the caller's, as a simulation needs to.
struct PagedCacheFactory {
  // With `backends`, only the timeout of `options.tiers` counts. With `wait`, no thread is started.
  static Result<std::unique_ptr<PagedCache>> Create(const Layout& layout,
                                                    const PagedCacheOptions& options,
                                                    std::optional<TierBackends> backends,
                                                    SimulatedWait wait);

  static void CheckInvariants(const PagedCache& cache);
};

// The least pool for a sequence of so many tokens. A step keeps the state that it began with.
inline int64_t PagedBytesFor(const Layout& layout, int32_t tokens) {
  return layout.PeakBytes(tokens, 1) + layout.StateBytes();
}

class PagedCore {
 public:
  PagedCore(const ModelInfo& info, const KvManagerOptions& options, Location location,
            std::unique_ptr<PageDevice> device, TierBackends backends, SimulatedWait wait);
  ~PagedCore() { const Lock lock = Enter(); }  // So that sequences are freed at the present time.

  // As in PagedCache.
  Result<Allocation> Allocate(std::span<const Token> tokens, const SequenceOptions& options);
  Status Extend(SequenceId id, std::span<const Token> tokens);
  Result<SequenceId> Fork(SequenceId id);
  Status Free(SequenceId id);
  Result<SequenceLength> Length(SequenceId id);
  Status Flush(std::chrono::milliseconds timeout);
  Result<ErasureReport> Erase(const std::string& tenant);
  Status ResetPrefixCache();
  Result<PagedCacheStats> stats();

  // The step is the caller's to use until EndStep, or until this is destroyed.
  Result<OpenStep*> BeginStep(std::span<const StepPart> parts, void* stream);
  // Commits the chunks whose entry of `statuses` is no error. Without any, it aborts.
  void EndStep(OpenStep& step, std::span<const Status> statuses = {});

  Status CheckInvariants();

 private:
  using Lock = std::unique_lock<std::mutex>;

  // Of a sequence whose Allocate has returned.
  struct Entry {
    const SequenceGroup& kv;
    bool in_step = false;
    bool freed = false;  // And goes when its step ends.
  };

  Result<Entry*> Find(SequenceId id);
  Result<Entry*> FindIdle(SequenceId id);
  SequenceId Add(const SequenceGroup& kv);
  void RemoveIfFreed(const Entry& entry);
  Entry& EntryOf(const GroupChunk& chunk) { return entries_.at(SequenceId{chunk.group->id()}); }

  Result<std::vector<GroupChunk>> ChunksOf(std::span<const StepPart> parts);
  Status Reserve(std::span<const GroupChunk> chunks);
  void Commit(const GroupChunk& chunk);
  Status CheckFits(int64_t tokens) const;

  // Takes the mutex, and brings the manager up to the present.
  Lock Enter();
  void Poll();
  void WaitForTiers(Lock& lock, Instant until = Instant::max());
  void WakePoller();
  void RunPoller(const std::stop_token& stop);

  const Location location_;
  const int32_t max_tokens_;  // Of a sequence.
  const std::function<Instant()> clock_;
  const SimulatedWait simulated_wait_;
  // Apart from `mutex_`, since the manager's `wake` may be called with or without that.
  std::mutex poller_mutex_;
  std::condition_variable_any poller_woken_;
  bool poll_requested_ = false;
  std::mutex mutex_;
  std::condition_variable tiers_moved_;
  const std::unique_ptr<PageDevice> device_;
  KvManager manager_;
  std::map<SequenceId, Entry> entries_;
  std::list<OpenStep> steps_;
  uint64_t next_id_ = 1;
  PagedCacheStats totals_;
  Instant now_;
  std::jthread poller_;  // Last, so that it ends first.
};

}  // namespace kvkeep
