// One replica's clock, and the I/O queues and stores whose work takes time on it. Not thread-safe.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <vector>

#include "lib/base/instant.h"
#include "lib/store/block_store.h"
#include "lib/store/task_queue.h"

namespace kvkeep::sim {

inline constexpr Instant kTraceStart = Instant() + std::chrono::hours(1);

// A task takes the time that it spends on the clock, and its queue starts no other meanwhile.
class TimedIo {
 public:
  Instant now() const { return now_; }
  void set_now(Instant now) { now_ = now; }
  void Spend(Seconds time) { now_ += std::chrono::ceil<Instant::duration>(time); }

  // The queue must not outlive this.
  std::unique_ptr<TaskQueue> MakeQueue();

  // When the next task starts. Instant::max() if there is none.
  Instant NextStart() const;

  // Runs that task, and leaves the clock at its end.
  void RunNext();

 private:
  class Queue;

  Queue* Next() const;

  Instant now_ = kTraceStart;
  std::vector<Queue*> queues_;
};

// What is stored. Several replicas may open one.
struct StoreContents;

std::shared_ptr<StoreContents> MakeStoreContents(int64_t capacity_bytes);

// Stands in for a disk or a Valkey: it keeps its blocks in memory, and evicts as they do. It must
// not outlive `io`.
std::unique_ptr<BlockStore> OpenTimedStore(std::shared_ptr<StoreContents> contents, TimedIo& io,
                                           int64_t read_bytes_per_second);

}  // namespace kvkeep::sim
