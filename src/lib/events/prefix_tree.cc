#include "lib/events/prefix_tree.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <ranges>

#include "lib/cache/sequence.h"

namespace kvkeep {
namespace {

MediaSet EndsOf(const PrefixNode& node) {
  MediaSet ends = 0;
  for (const KvMedium medium : kKvMedia) {
    if (node.ends[static_cast<size_t>(medium)] > 0) ends |= BitOf(medium);
  }
  return ends;
}

bool HasNoBlock(const PrefixNode& node) {
  return std::ranges::count(node.media, 0) == std::ssize(node.media);
}

// Parents first, and each once.
void SortByDepth(std::vector<PrefixNode*>& nodes) {
  std::ranges::sort(nodes, {},
                    [](const PrefixNode* node) { return std::pair(node->depth, node->hash()); });
  nodes.erase(std::ranges::unique(nodes).begin(), nodes.end());
}

// `nodes` are in the order of their depth, and each stays in the media that `kept` gives for it.
void AppendRemovals(std::span<PrefixNode* const> nodes,
                    const std::function<MediaSet(const PrefixNode&)>& kept,
                    std::vector<KvEvent>& events) {
  std::array<std::vector<uint64_t>, kKvMedia.size()> hashes;
  for (const PrefixNode* node : std::views::reverse(nodes)) {
    const MediaSet left = node->announced & ~kept(*node);
    for (const KvMedium medium : kKvMedia) {
      if ((left & BitOf(medium)) != 0) hashes[static_cast<size_t>(medium)].push_back(node->hash());
    }
  }
  for (const KvMedium medium : kKvMedia) {
    std::vector<uint64_t>& removed = hashes[static_cast<size_t>(medium)];
    if (!removed.empty()) events.push_back({KvEvent::Kind::kRemoved, medium, std::move(removed)});
  }
}

}  // namespace

uint64_t EventHashOf(const BlockKey& key) {
  uint64_t hash = 0;
  std::memcpy(&hash, key.data() + sizeof hash, sizeof hash);
  return hash;
}

bool PrefixNode::IsIn(KvMedium medium) const {
  return std::ranges::any_of(media, [&](MediaSet set) { return (set & BitOf(medium)) != 0; });
}

PrefixTree::PrefixTree(Layout layout, std::function<void(const PrefixNode&)> on_remove)
    : layout_(std::move(layout)), on_remove_(std::move(on_remove)) {
  for (int32_t group = 0; group < std::ssize(layout_.groups()); ++group) {
    if (layout_.groups()[group].span.kind == AttentionSpan::Kind::kFull) full_group_ = group;
  }
}

PrefixNode* PrefixTree::Find(uint64_t hash) {
  const auto found = nodes_.find(hash);
  return found == nodes_.end() ? nullptr : &found->second;
}

PrefixNode* PrefixTree::Find(const Digest& key) {
  PrefixNode* node = Find(EventHashOf(key));
  return node != nullptr && node->key == key ? node : nullptr;
}

PrefixNode* PrefixTree::FindOrAddRoot(const Digest& key, const std::shared_ptr<const Owner>& owner,
                                      bool hidden) {
  if (PrefixNode* known = Find(key)) return known;
  PrefixNode* root = Insert({.key = key, .owner = owner, .past_misses = hidden ? kNever : 0});
  if (root != nullptr) roots_[owner.get()].insert(root);
  return root;
}

PrefixNode* PrefixTree::Add(PrefixNode& parent, const Digest& key, std::span<const Token> tokens) {
  PrefixNode* node = Insert({.key = key,
                             .owner = parent.owner,
                             .parent = &parent,
                             .tokens = {tokens.begin(), tokens.end()},
                             .media = std::vector<MediaSet>(layout_.num_groups()),
                             .depth = parent.depth + 1,
                             .child_index = static_cast<int32_t>(parent.children.size())});
  if (node == nullptr) return nullptr;
  parent.children.push_back(node);
  changed_.push_back(node);
  return node;
}

PrefixNode* PrefixTree::Insert(PrefixNode&& node) {
  const uint64_t hash = node.hash();
  const auto [entry, is_new] = nodes_.try_emplace(hash, std::move(node));
  released_.push_back(hash);
  return is_new ? &entry->second : nullptr;
}

void PrefixTree::Set(const BlockKey& key, KvMedium medium, bool present) {
  PrefixNode* node = Find(EventHashOf(key));
  if (node == nullptr || !std::equal(key.begin() + 1, key.end(), node->key.begin() + 1)) return;
  Set(*node, key[0] ^ node->key[0], medium, present);  // The inverse of GroupKey.
}

void PrefixTree::Set(PrefixNode& node, int32_t group, KvMedium medium, bool present) {
  MediaSet& media = node.media[group];
  media = present ? media | BitOf(medium) : media & ~BitOf(medium);
  changed_.push_back(&node);
  if (media == 0) released_.push_back(node.hash());
}

void PrefixTree::SetHidden(const Owner& owner, bool hidden) {
  for (PrefixNode* root : roots_[&owner]) {
    root->past_misses = hidden ? kNever : 0;
    changed_.insert(changed_.end(), root->children.begin(), root->children.end());
  }
}

void PrefixTree::Unpin(PrefixNode& node) {
  if (--node.pins == 0) released_.push_back(node.hash());
}

void PrefixTree::Announce(std::vector<KvEvent>& events) {
  if (changed_.empty()) return;
  SortByDepth(changed_);
  for (PrefixNode* node : changed_) Evaluate(*node);
  changed_.clear();

  SortByDepth(affected_);
  StoredRuns runs(events);
  for (const PrefixNode* node : affected_) {
    const auto parent_hash = node->depth > 1 ? std::optional(node->parent->hash()) : std::nullopt;
    runs.Add(MediaToAnnounce(*node) & ~node->announced, node->hash(), parent_hash, node->tokens);
  }
  AppendRemovals(
      affected_, [this](const PrefixNode& node) { return MediaToAnnounce(node); }, events);
  for (PrefixNode* node : affected_) node->announced = MediaToAnnounce(*node);
  affected_.clear();
}

// Goes down only as far as a missing block is seen. Chains are too long to recurse on.
void PrefixTree::Evaluate(PrefixNode& top) {
  for (std::vector<PrefixNode*> stack = {&top}; !stack.empty();) {
    PrefixNode& node = *stack.back();
    stack.pop_back();
    const int32_t position = node.depth * layout_.block_tokens();
    int32_t past_misses = node.parent->past_misses;
    for (size_t group = 0; group < layout_.groups().size(); ++group) {
      if (node.media[group] != 0) continue;
      past_misses = std::max(past_misses, FirstBlindTo(layout_.groups()[group].span, position - 1));
    }
    if (past_misses <= position) past_misses = 0;
    if (std::exchange(node.past_misses, past_misses) != past_misses) {
      stack.insert(stack.end(), node.children.begin(), node.children.end());
    }
    affected_.push_back(&node);
    SetEnd(node, EndAt(node));
  }
}

// Nothing if no hit can end here. Otherwise the slowest medium that this node's blocks must come
// from. With a full group that is of no interest, and one bit spares counting it up the tree.
MediaSet PrefixTree::EndAt(const PrefixNode& node) const {
  const auto checkpoint = std::span(node.media).subspan(layout_.groups().size());
  if (node.past_misses > 0 || std::ranges::count(checkpoint, 0) > 0) return 0;
  if (full_group_) return BitOf(KvMedium::kPool);
  MediaSet slowest = 0;
  for (const MediaSet media : node.media) {
    if (media != 0) slowest = std::max<MediaSet>(slowest, 1 << std::countr_zero(media));
  }
  return slowest;
}

void PrefixTree::SetEnd(PrefixNode& node, MediaSet end) {
  MediaSet before = std::exchange(node.own_end, end);
  MediaSet after = end;
  for (PrefixNode* above = &node; above->depth > 0 && before != after; above = above->parent) {
    const MediaSet ends = EndsOf(*above);
    for (const KvMedium medium : kKvMedia) {
      above->ends[static_cast<size_t>(medium)] +=
          ((after & BitOf(medium)) != 0 ? 1 : 0) - ((before & BitOf(medium)) != 0 ? 1 : 0);
    }
    before = ends;
    after = EndsOf(*above);
    affected_.push_back(above);
  }
}

// With no full group most nodes need no block of their own, and are where the ends below them are.
MediaSet PrefixTree::MediaToAnnounce(const PrefixNode& node) const {
  const MediaSet ends = EndsOf(node);
  return full_group_ && ends != 0 ? node.media[*full_group_] : ends;
}

void PrefixTree::Prune(int64_t ticket, int64_t done) {
  for (const uint64_t hash : released_) {
    PrefixNode* node = Find(hash);
    if (node == nullptr || !HasNoBlock(*node)) continue;
    node->needed_until = ticket;
    waiting_.emplace_back(ticket, hash);
  }
  released_.clear();
  for (; !waiting_.empty() && waiting_.front().first <= done; waiting_.pop_front()) {
    PrefixNode* node = Find(waiting_.front().second);
    while (node != nullptr && node->children.empty() && node->pins == 0 &&
           node->needed_until <= done && HasNoBlock(*node)) {
      RemoveLeaf(*std::exchange(node, node->parent));
    }
  }
}

void PrefixTree::Remove(const Owner& owner, std::vector<KvEvent>& events) {
  std::erase_if(changed_, [&](const PrefixNode* node) { return node->owner.get() == &owner; });
  std::vector<PrefixNode*> owned(roots_[&owner].begin(), roots_[&owner].end());
  for (size_t next = 0; next < owned.size(); ++next) {
    const std::vector<PrefixNode*>& children = owned[next]->children;
    owned.insert(owned.end(), children.begin(), children.end());
  }
  AppendRemovals(owned, [](const PrefixNode&) { return MediaSet{0}; }, events);
  for (PrefixNode* node : std::views::reverse(owned)) RemoveLeaf(*node);
  roots_.erase(&owner);
}

void PrefixTree::RemoveLeaf(PrefixNode& node) {
  if (node.parent == nullptr) {
    roots_[node.owner.get()].erase(&node);
  } else {
    on_remove_(node);
    std::vector<PrefixNode*>& siblings = node.parent->children;
    siblings[node.child_index] = siblings.back();
    siblings.back()->child_index = node.child_index;
    siblings.pop_back();
  }
  nodes_.erase(node.hash());
}

}  // namespace kvkeep
