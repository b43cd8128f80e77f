// The tokens behind cached blocks, as a tree of prefixes, and which of those a router has been told
// of. Not thread-safe.
//
// A router takes a hit to be the longest chain of stored blocks. Ours must end where every layer
// group has what it still sees, and any recurrent layer its checkpoint. So a node is announced only
// while such an end is at it or below it.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "kvkeep/layout.h"
#include "lib/events/stored_runs.h"
#include "lib/store/owner.h"

namespace kvkeep {

// The same for every layer group's block. It shares no bit with an Outcome's block id, so a log of
// requests cannot be joined to the tokens in events.
uint64_t EventHashOf(const BlockKey& key);

// One block's worth of tokens, or a scope's root. Only the tree changes it, except where noted.
struct PrefixNode {
  uint64_t hash() const { return EventHashOf(key); }
  bool IsIn(KvMedium medium) const;  // With any group's block.

  Digest key{};  // Of the chain.
  std::shared_ptr<const Owner> owner;
  PrefixNode* parent = nullptr;
  std::vector<PrefixNode*> children;
  std::vector<Token> tokens;
  std::vector<MediaSet> media;  // [layer group]
  int32_t depth = 0;            // In blocks. A root's is 0.
  int32_t child_index = 0;
  int32_t pins = 0;
  // The first position that sees none of the blocks that are missing up to here, or 0 if that is
  // not beyond this node.
  int32_t past_misses = 0;
  // [medium] How many of itself and its children lead to the end of a hit.
  std::array<int32_t, kKvMedia.size()> ends{};
  MediaSet own_end = 0;
  MediaSet announced = 0;
  int64_t needed_until = 0;  // A ticket of Prune's.

  // These are DiskEvents'.
  uint64_t record = 0;  // The one that has its tokens, or 0.
  WallTime written_at;
};

class PrefixTree {
 public:
  // `on_remove` hears of each node but a root, just before it goes.
  PrefixTree(Layout layout, std::function<void(const PrefixNode&)> on_remove);

  const Layout& layout() const { return layout_; }

  PrefixNode* Find(uint64_t hash);
  PrefixNode* Find(const Digest& key);

  // These two give null in the unheard-of case that another node has the key's hash. A new node has
  // no blocks.
  PrefixNode* FindOrAddRoot(const Digest& key, const std::shared_ptr<const Owner>& owner,
                            bool hidden);
  PrefixNode* Add(PrefixNode& parent, const Digest& key, std::span<const Token> tokens);

  // A block has come to a medium, or left it. A key that no node has is passed over.
  void Set(const BlockKey& key, KvMedium medium, bool present);
  void Set(PrefixNode& node, int32_t group, KvMedium medium, bool present);

  // Nothing of a hidden owner's can hit.
  void SetHidden(const Owner& owner, bool hidden);

  // A pinned node stays though it has no blocks, as do those above it.
  static void Pin(PrefixNode& node) { ++node.pins; }
  void Unpin(PrefixNode& node);

  // Appends the events for all that has changed: the stored first, so that a block that moves is
  // never in no medium.
  void Announce(std::vector<KvEvent>& events);

  // Removes all the nodes of an owner, pinned or not, and appends the events for that.
  void Remove(const Owner& owner, std::vector<KvEvent>& events);

  // Right after Announce: removes nodes that have no blocks, pins or children. A block may be on
  // its way to the disk, so a node that lost one waits until `done` has reached the `ticket` of the
  // call after that.
  void Prune(int64_t ticket, int64_t done);

 private:
  PrefixNode* Insert(PrefixNode&& node);
  void Evaluate(PrefixNode& top);
  MediaSet EndAt(const PrefixNode& node) const;
  void SetEnd(PrefixNode& node, MediaSet end);
  MediaSet MediaToAnnounce(const PrefixNode& node) const;
  void RemoveLeaf(PrefixNode& node);

  const Layout layout_;
  const std::function<void(const PrefixNode&)> on_remove_;
  std::optional<int32_t> full_group_;  // The one that sees every token.
  std::unordered_map<uint64_t, PrefixNode> nodes_;
  std::map<const Owner*, std::set<PrefixNode*>> roots_;
  std::vector<PrefixNode*> changed_;  // Since Announce. It and the next may have repeats.
  std::vector<PrefixNode*> affected_;
  std::vector<uint64_t> released_;                    // Since Prune.
  std::deque<std::pair<int64_t, uint64_t>> waiting_;  // A ticket, and a node's hash.
};

}  // namespace kvkeep
