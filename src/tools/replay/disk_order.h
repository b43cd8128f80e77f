// The order in which a disk that is only modelled gives up its blocks, as a real one's catalog has
// it. Blocks are the caller's dense ids. Not thread-safe.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "lib/base/id_list.h"
#include "lib/policy/tier_policy.h"

namespace kvkeep {

class DiskOrder {
 public:
  // Only while it is empty. With no policy, the least recently used goes first.
  void set_policy(std::shared_ptr<TierPolicy> policy) { policy_ = std::move(policy); }

  int64_t size() const { return size_; }
  bool Has(uint32_t block) const { return block < entries_.size() && entries_[block].is_stored; }

  // The policy knows the block by `key`.
  void Add(uint32_t block, uint64_t key);

  // Of a block that it has.
  void SetKey(uint32_t block, uint64_t key);
  void Touch(uint32_t block);

  // Takes out the next to go, of which there must be one.
  uint32_t Evict();

 private:
  struct Entry {
    bool is_stored = false;
    KeyId key_id = kNoId;
    uint64_t key = 0;
  };

  void Enrol(uint32_t block, uint64_t key);
  void Withdraw(uint32_t block);

  std::shared_ptr<TierPolicy> policy_;
  int64_t size_ = 0;
  IdList by_recency_;
  std::vector<IdList::Link> links_;
  std::vector<Entry> entries_;      // [block]
  std::vector<uint32_t> block_of_;  // [key id]
};

}  // namespace kvkeep
