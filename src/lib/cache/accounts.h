// Whose each keyed block is, when it was last used, and how long it is retained: all that quotas,
// expiry and retention need. It only names the blocks that are due, and the pool acts on them.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "lib/base/id_list.h"
#include "lib/base/instant.h"
#include "lib/cache/block.h"

namespace kvkeep {

// Blocks in order of a time, and among equal times in order of insertion. Blocks that share a time,
// as all of one request's do, share one node of a tree, so each operation on the newest time or on
// a block that is present takes constant time.
class TimeOrder {
 public:
  using Runs = std::map<Instant, IdList>;

  // Orders may share these, as long as a block is in only one of them.
  struct Nodes {
    Instant time(BlockId id) const { return runs[Index(id)]->first; }

    std::vector<IdList::Link> links;
    std::vector<Runs::iterator> runs;
  };

  explicit TimeOrder(Nodes& nodes) : nodes_(nodes) {}

  bool empty() const { return runs_.empty(); }
  BlockId front() const { return BlockId{runs_.begin()->second.front()}; }
  bool HasBefore(Instant time) const { return !empty() && runs_.begin()->first < time; }

  void Insert(BlockId id, Instant time) {
    const bool is_newest = !empty() && runs_.rbegin()->first == time;
    const auto run = is_newest ? --runs_.end() : runs_.try_emplace(runs_.end(), time);
    run->second.PushBack(nodes_.links, Index(id));
    GrowTo(nodes_.runs, Index(id)) = run;
  }

  void Remove(BlockId id) {
    const auto run = nodes_.runs[Index(id)];
    run->second.Remove(nodes_.links, Index(id));
    if (run->second.empty()) runs_.erase(run);
  }

 private:
  Nodes& nodes_;
  Runs runs_;
};

class Accounts {
 public:
  // A block's life: it gets a key, is cached and held in turn, and loses its key while it is held.
  void Open(BlockId id, const CacheOwner& owner, int64_t bytes);
  void Cache(BlockId id, Instant used_at);
  void Uncache(BlockId id);
  void Close(BlockId id);

  // Forgets an owner that has no blocks left.
  void Erase(uint32_t owner_id) { accounts_.erase(owner_id); }
  void Clear() { accounts_.clear(); }

  // Of a block that has a key, cached or held. Nothing ends its retention.
  void SetRetention(BlockId id, std::optional<Instant> until);

  bool has_key(BlockId id) const;
  const CacheOwner& owner(BlockId id) const { return blocks_[Index(id)].account->owner; }
  Instant used_at(BlockId id) const { return use_nodes_.time(id); }  // Of a cached block.
  std::optional<Instant> retained_until(BlockId id) const;
  int64_t retained_bytes() const { return retained_bytes_; }

  // Names cached blocks that were last used before `cutoff`, and those that put their owner over
  // its quota: the oldest first, and retained ones last. `remove` must close each.
  void ForEachDue(Instant cutoff, const std::function<void(BlockId, RemovalCause)>& remove);

  // Names retained blocks whose time is up, and those beyond their owner's quota or `limit_bytes`:
  // from the owner that retains most, the soonest to end. `end` must end each one's retention.
  void ForEachLapsed(Instant now, int64_t limit_bytes, const std::function<void(BlockId)>& end);

  // The oldest retained, cached block of the owner that retains most. There must be one.
  BlockId RetainedVictim() const;

 private:
  struct Account {
    Account(TimeOrder::Nodes& use_nodes, TimeOrder::Nodes& end_nodes)
        : cached(use_nodes), cached_retained(use_nodes), retained(end_nodes) {}

    bool Exceeds(int64_t bytes) const { return owner.quota_bytes > 0 && bytes > owner.quota_bytes; }

    CacheOwner owner;
    int64_t cached_bytes = 0;
    int64_t retained_bytes = 0;
    TimeOrder cached;           // By last use.
    TimeOrder cached_retained;  // Likewise. A cached block is in one of these two.
    TimeOrder retained;         // By the end of retention, held blocks too.
  };

  struct Block {
    TimeOrder& use_order() const { return retained ? account->cached_retained : account->cached; }

    Account* account = nullptr;  // Set while the block has a key.
    int64_t bytes = 0;
    bool cached = false;
    bool retained = false;
  };

  std::vector<Block> blocks_;
  TimeOrder::Nodes use_nodes_;
  TimeOrder::Nodes end_nodes_;
  std::map<uint32_t, Account> accounts_;    // By owner id.
  std::map<uint32_t, Account*> retaining_;  // Those that retain anything.
  int64_t retained_bytes_ = 0;
};

}  // namespace kvkeep
