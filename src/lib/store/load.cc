#include "lib/store/load.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "lib/store/task_queue.h"

namespace kvkeep {

Load::Load(std::shared_ptr<const Owner> owner, const Pages& pages, std::vector<Target> targets,
           Instant started_at)
    : owner_(std::move(owner)),
      pages_(pages),
      targets_(std::move(targets)),
      started_at_(started_at),
      filled_(targets_.size()),
      unsettled_(targets_.size()),
      ended_at_(started_at) {}

void Load::Abandon() {
  abandoned_ = true;
  const std::scoped_lock wait_for_writers(filling_);
}

void Load::ClearUnfilled(BlockMemory& memory) {
  if (std::exchange(cleared_, true)) return;
  const std::scoped_lock lock(filling_);
  for (size_t index = 0; index < targets_.size(); ++index) {
    if (!filled_[index]) memory.Clear(targets_[index].place);
  }
}

Load::Batch Load::TakeBatch(size_t least_bytes, size_t max_bytes) {
  if (abandoned_) return {};
  const auto thread_share = [&](size_t first) {
    return (targets_.size() - first) * targets_.back().bytes / kReaderThreads;
  };
  if (thread_share(0) <= max_bytes) least_bytes = max_bytes;  // One round of reads does it all.
  // Lock-free: a thread that loses the race cuts its batch again from where the winner's ends.
  Batch batch{.begin = next_};
  do {
    const size_t limit = std::clamp(thread_share(batch.begin), least_bytes, max_bytes);
    size_t bytes = 0;
    for (batch.end = batch.begin; batch.end < targets_.size() && bytes < limit; ++batch.end) {
      bytes += targets_[batch.end].bytes;
    }
  } while (!next_.compare_exchange_weak(batch.begin, batch.end));
  return batch;
}

bool Load::Fill(size_t index, const Pages::Writer& write) {
  if (abandoned_) return true;  // Before the lock too, so that writers cannot starve Abandon.
  const std::shared_lock lock(filling_);
  if (abandoned_) return true;
  // A fault of the device leaves the page unfilled, but is no reason to drop the stored block.
  bool whole = true;
  filled_[index] = pages_.Write(targets_[index].place,
                                [&](std::span<std::byte> page) { return whole = write(page); });
  return whole;
}

bool Load::Settle(Batch batch, Instant now) {
  ended_at_ = now;
  return (unsettled_ -= batch.end - batch.begin) == 0;
}

}  // namespace kvkeep
