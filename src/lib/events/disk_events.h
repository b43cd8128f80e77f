// Keeps a PrefixTree true to the disk tier, and keeps the tokens of that tier's blocks there as
// TokenRecords. Borrows both. For the manager's owner.
//
// It assumes no order of eviction. A record that the disk loses is written again if its tokens are
// still needed, and one that is of no more use is never read, and so is soon evicted.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "lib/events/prefix_tree.h"
#include "lib/events/token_record.h"
#include "lib/store/store_tier.h"

namespace kvkeep {

class DiskEvents {
 public:
  DiskEvents(PrefixTree& tree, StoreTier& tier, const Digest& model_key);
  DiskEvents(const DiskEvents&) = delete;
  DiskEvents& operator=(const DiskEvents&) = delete;
  ~DiskEvents() { tier_.link.store().Watch(nullptr); }

  // Once, first of all. Reads the records of these owners, and adds their nodes to the tree.
  void Load(std::span<const std::shared_ptr<const Owner>> owners);

  // For each other node, as it comes and goes.
  void Attach(PrefixNode& node);
  void Detach(const PrefixNode& node);

  // Tells the tree what the disk has gained and lost.
  void Poll();

  // PrefixTree::Prune's: the writes that have been asked for, and those that Poll has seen end.
  int64_t ticket() const { return tier_.link.staging().added(); }
  int64_t done() const { return done_; }

  // Starts to write the tokens that no record has.
  void Save();
  // The same, and waits for it.
  void SaveAtExit();

 private:
  struct Change {
    BlockName name;
    WallTime used_at;
    bool stored = false;
  };

  struct LoadedRun {
    TokenRun run;
    std::shared_ptr<const Owner> owner;
    uint64_t record = 0;
    WallTime used_at;
  };

  struct Draft {
    TokenRecord record;
    std::vector<PrefixNode*> nodes;
    WallTime used_at;
  };

  struct Write {
    int64_t ticket = 0;
    uint64_t record = 0;
    int64_t lost_blocks = 0;  // The writer's count, before it.
  };

  static uint64_t IdOf(const BlockName& name) { return DigestHash()(name.id); }
  static uint64_t IdOf(const PrefixNode& node, int32_t group);

  std::vector<Change> TakeChanges();
  void Apply(const Change& change);
  void AddRun(const LoadedRun& loaded);
  void CollectLostRecords();
  void Release(uint64_t record, bool write_again);
  void AddToDraft(Draft& draft, PrefixNode& node, WallTime used_at);
  void Submit(Draft& draft);

  PrefixTree& tree_;
  StoreTier& tier_;
  const Digest model_key_;
  std::mutex mutex_;
  std::vector<Change> changes_;  // From the tier's threads.
  int64_t done_ = 0;
  // These three are by IdOf.
  std::unordered_map<uint64_t, WallTime> stored_;                         // All that the disk has.
  std::unordered_map<uint64_t, std::pair<PrefixNode*, int32_t>> blocks_;  // And the group.
  std::unordered_map<uint64_t, std::vector<uint64_t>> records_;           // Their nodes' hashes.
  std::deque<Write> writes_;
  std::vector<uint64_t> lost_records_;
  std::vector<uint64_t> unsaved_;  // Hashes of nodes that, or whose ancestors, may have no record.
};

}  // namespace kvkeep
