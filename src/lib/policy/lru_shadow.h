// What LRU would have done with the same requests and as much room, and the two things that follow
// from it: whether to evict as LRU does, and what a write to a full disk must be expected to gain.
#pragma once

#include <cstdint>
#include <vector>

#include "lib/base/id_list.h"

namespace kvkeep {

class LruShadow {
 public:
  // The run, of so many blocks, becomes the most recent.
  void Renew(uint32_t run, int32_t blocks);
  // Up to `blocks` of its first leave it. Returns how many of those LRU had.
  int32_t Take(uint32_t run, int32_t blocks);
  void EvictDownTo(int64_t blocks);

  // One request's blocks: those that the tiers had, those that LRU had, those that have been asked
  // for before, and all.
  void Compare(int64_t hits, int64_t lru_hits, int64_t known_blocks, int64_t blocks);
  // Blocks that LRU would have written besides its misses, and one that was really written.
  void CountNewBlocks(int64_t blocks) { lru_writes_ += static_cast<double>(blocks); }
  void CountWrite() { ++writes_; }
  // After Compare, while the disk cannot take every block. It may have fallen behind, too.
  void AdjustPrice(bool lost_writes);

  // Whether LRU has hit more, so that it should decide for a while.
  bool is_ahead() const { return lru_requests_left_ > 0; }
  // In uses of the block.
  float write_price() const { return static_cast<float>(write_price_); }

 private:
  double Lead() const;

  IdList order_;  // Least recent first.
  std::vector<IdList::Link> links_;
  std::vector<int32_t> blocks_;  // [run]
  int64_t size_ = 0;

  // Sums over recent requests.
  double lead_ = 0;  // Of our hits over LRU's.
  double lead_squared_ = 0;
  double writes_ = 0;
  double lru_writes_ = 0;

  // The share of recent requests' blocks that LRU had lost.
  double lru_misses_ = 0;
  double lru_misses_at_loss_ = 0;  // Of the last trial.
  int64_t trial_requests_ = 0;     // Since LRU last decided.
  int64_t lru_requests_left_ = 0;
  int lost_trials_ = 0;  // In a row.
  double write_price_ = 0;
};

}  // namespace kvkeep
