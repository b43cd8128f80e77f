// Blocks on their way from one tier into pages of the pool, shared by the engine and I/O threads.
//
// I/O threads touch a page only inside Fill, and only with bytes that they have already. So the
// engine can take its pages back at any time, and a late answer finds nothing to write to.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <shared_mutex>
#include <span>
#include <vector>

#include "lib/base/instant.h"
#include "lib/cache/block.h"
#include "lib/store/owner.h"
#include "lib/store/pages.h"

namespace kvkeep {

class Load {
 public:
  struct Target {
    BlockKey key;
    BlockPlace place;
    int64_t bytes = 0;
  };

  // Indices into targets().
  struct Batch {
    size_t begin = 0;
    size_t end = 0;
  };

  // `pages` need last only until Abandon.
  Load(std::shared_ptr<const Owner> owner, const Pages& pages, std::vector<Target> targets,
       Instant started_at);

  const Owner& owner() const { return *owner_; }
  std::span<const Target> targets() const { return targets_; }

  // For the engine. Once Abandon returns, no page is written again.
  bool filled(size_t index) const { return filled_[index]; }
  bool ended() const { return unsettled_ == 0; }
  Seconds Elapsed(Instant now) const { return (ended() ? ended_at_.load() : now) - started_at_; }
  void Abandon();
  // Zeroes the pages that are not filled yet, between two fills. `memory` is theirs.
  void ClearUnfilled(BlockMemory& memory);

  // For I/O threads. The batch is empty when there is no more to do. The last batches of a long
  // load shrink towards `least_bytes`, since the tier rests while they are decrypted.
  Batch TakeBatch(size_t least_bytes, size_t max_bytes);
  // Unless the load is abandoned, calls `write` with the page. Returns false if that did.
  bool Fill(size_t index, const Pages::Writer& write);
  // Every target of the batch is filled, or never will be. Returns whether that ended the load.
  bool Settle(Batch batch, Instant now);

 private:
  const std::shared_ptr<const Owner> owner_;
  const Pages& pages_;
  const std::vector<Target> targets_;
  const Instant started_at_;
  std::vector<std::atomic<bool>> filled_;
  std::atomic<size_t> next_ = 0;
  std::atomic<size_t> unsettled_;
  std::atomic<Instant> ended_at_;
  std::atomic<bool> abandoned_ = false;
  bool cleared_ = false;  // Once is enough, and an erasure of all tenants asks for each of them.
  std::shared_mutex filling_;
};

}  // namespace kvkeep
