#include "lib/cache/prompt_history.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "lib/cache/block_keys.h"

namespace kvkeep {
namespace {

constexpr size_t kMaxChildren = 32;
constexpr int64_t kNodeOverheadBytes = 128;  // Links, the index's entry and malloc's headers.
constexpr int kSketchBits = 4;
constexpr uint32_t kEmptyBucket = UINT32_MAX;

// A MinHash of the prompt's runs of eight tokens.
std::vector<uint32_t> SketchOf(std::span<const Token> prompt) {
  constexpr uint64_t kOdd = 0x9E3779B97F4A7C15;
  std::vector<uint32_t> sketch(1 << kSketchBits, kEmptyBucket);
  uint64_t run = 0;
  for (const Token token : prompt) {
    run = (run << 8) + static_cast<uint64_t>(token) * kOdd;
    const uint64_t mixed = (run ^ (run >> 32)) * kOdd;
    uint32_t& bucket = sketch[mixed >> (64 - kSketchBits)];
    bucket = std::min(bucket, static_cast<uint32_t>(mixed >> (32 - kSketchBits)));
  }
  return sketch;
}

// Whether about a third or more of two prompts' text is common to both, wherever it stands.
bool Resemble(std::span<const uint32_t> a, std::span<const uint32_t> b) {
  size_t equal = 0;
  for (size_t i = 0; i < std::min(a.size(), b.size()); ++i) {
    if (a[i] == b[i] && a[i] != kEmptyBucket) ++equal;
  }
  return equal > a.size() / 3;
}

const Digest& ParentKey(const Sequence& sequence, int32_t index) {
  return index == 0 ? sequence.scope()->root_key : sequence.chain_keys()[index - 1];
}

}  // namespace

void MissRuns::Until(int32_t end, MissReason reason, int32_t diverged_at) {
  if (end <= end_) return;
  if (runs_.empty() || runs_.back().reason != reason) {
    runs_.push_back({.reason = reason, .first_token = end_, .diverged_at = diverged_at});
  }
  runs_.back().tokens += end - std::exchange(end_, end);
}

PromptHistory::PromptHistory(int32_t block_tokens, int64_t capacity_bytes,
                             std::chrono::milliseconds ttl)
    : block_tokens_(block_tokens), capacity_bytes_(capacity_bytes), ttl_(ttl) {}

void PromptHistory::Record(const Sequence& sequence, int32_t prompt_tokens, Instant now) {
  const std::span<const Token> tokens = sequence.tokens().first(sequence.num_computed_tokens());
  if (tokens.empty()) return;
  const auto blocks = static_cast<int32_t>(tokens.size() / block_tokens_);
  // The tail is a node even when it is empty: what follows it is new, and no divergence.
  const Digest tail_key =
      ChainKey(ParentKey(sequence, blocks), tokens.last(tokens.size() % block_tokens_));
  std::optional<Id> child;
  // From the tail to the root, at -1, so that a parent is always newer than its children.
  for (int32_t index = blocks; index >= -1; --index) {
    const Id id = DigestHash()(index == blocks ? tail_key : ParentKey(sequence, index + 1));
    Node& node = Use(id, sequence.scope()->owner.id, now);
    bytes_ -= BytesOf(node);
    if (index >= 0 && node.tokens.empty()) {
      const std::span<const Token> rest = tokens.subspan(size_t{1} * index * block_tokens_);
      node.tokens.assign(rest.begin(), rest.begin() + std::min<size_t>(rest.size(), block_tokens_));
    }
    if (sequence.checkpoints().contains(index + 1)) node.had_checkpoint = true;
    if (index == 0) node.sketch = SketchOf(sequence.tokens().first(prompt_tokens));
    if (child) {
      std::erase(node.children, *child);
      if (node.children.size() == kMaxChildren) node.children.erase(node.children.begin());
      node.children.push_back(*child);
    }
    child = id;
    bytes_ += BytesOf(node);
    while (bytes_ > capacity_bytes_) {
      Order& oldest = expired_.empty() ? live_ : expired_;
      Remove(oldest, oldest.begin());
    }
  }
}

std::vector<Miss> PromptHistory::Explain(const Sequence& sequence, int32_t cached_tokens,
                                         int32_t attention_blocks) const {
  MissRuns misses(cached_tokens);
  const int32_t index = AddLostBlocks(sequence, attention_blocks, misses);
  const Match match = MatchBlock(sequence, index);
  const int32_t seen_until = index * block_tokens_ + match.tokens;
  if (match.diverges) misses.Until(sequence.num_tokens(), MissReason::kDiverged, seen_until);
  misses.Until(seen_until, MissReason::kPartialBlock);
  misses.Until(sequence.num_tokens(), MissReason::kNeverSeen);
  return misses.runs();
}

std::vector<Miss> PromptHistory::ExplainByBlocks(const Sequence& sequence, int32_t cached_tokens,
                                                 int32_t attention_blocks) const {
  MissRuns misses(cached_tokens);
  const int32_t index = AddLostBlocks(sequence, attention_blocks, misses);
  if (index == sequence.num_reusable_blocks()) {
    misses.Until(sequence.num_tokens(), MissReason::kPartialBlock);
  } else if (index > 0 && AllWentOnPast(sequence, index)) {
    misses.Until(sequence.num_tokens(), MissReason::kDiverged, index * block_tokens_);
  }
  misses.Until(sequence.num_tokens(), MissReason::kNeverSeen);
  return misses.runs();
}

PromptHistory::SharedPrefix PromptHistory::FindSharedPrefix(const Sequence& sequence) const {
  SharedPrefix shared;
  const Node* last = nullptr;
  for (; shared.blocks < sequence.num_reusable_blocks(); ++shared.blocks) {
    const Node* node = Find(sequence.chain_keys()[shared.blocks]);
    if (node == nullptr || node->expired) break;
    last = node;
  }
  if (last == nullptr || shared.blocks == sequence.num_reusable_blocks()) return shared;
  shared.parts = std::ranges::any_of(last->children, [this](Id id) {
    const auto child = nodes_.find(id);
    return child != nodes_.end() && std::ssize(child->second->tokens) == block_tokens_;
  });
  return shared;
}

void PromptHistory::Expire(Instant now) {
  while (ttl_.count() > 0 && !live_.empty() && live_.front().used_at < now - ttl_) {
    Node& node = live_.front();
    bytes_ -= BytesOf(node);
    node = {.id = node.id, .owner_id = node.owner_id, .expired = true};
    bytes_ += BytesOf(node);
    expired_.splice(expired_.end(), live_, live_.begin());
  }
}

void PromptHistory::Forget(uint32_t owner_id) {
  for (Order* order : {&expired_, &live_}) {
    for (auto next = order->begin(); next != order->end();) {
      const auto node = next++;
      if (node->owner_id == owner_id) Remove(*order, node);
    }
  }
}

void PromptHistory::Clear() {
  nodes_.clear();
  expired_.clear();
  live_.clear();
  bytes_ = 0;
}

int64_t PromptHistory::BytesOf(const Node& node) {
  return kNodeOverheadBytes +
         static_cast<int64_t>(sizeof node + node.tokens.capacity() * sizeof(Token) +
                              node.sketch.capacity() * sizeof(uint32_t) +
                              node.children.capacity() * sizeof(Id));
}

const PromptHistory::Node* PromptHistory::Find(const Digest& key) const {
  const auto entry = nodes_.find(DigestHash()(key));
  return entry == nodes_.end() ? nullptr : &*entry->second;
}

PromptHistory::Node& PromptHistory::Use(Id id, uint32_t owner_id, Instant now) {
  const auto [entry, is_new] = nodes_.try_emplace(id);
  if (is_new) {
    entry->second = live_.insert(live_.end(), {.id = id, .owner_id = owner_id});
    bytes_ += BytesOf(*entry->second);
  }
  Node& node = *entry->second;
  live_.splice(live_.end(), std::exchange(node.expired, false) ? expired_ : live_, entry->second);
  node.used_at = now;
  return node;
}

void PromptHistory::Remove(Order& order, Order::iterator node) {
  bytes_ -= BytesOf(*node);
  nodes_.erase(node->id);
  order.erase(node);
}

// Those after the hit that were computed before. Returns the index of the first that was not.
int32_t PromptHistory::AddLostBlocks(const Sequence& sequence, int32_t attention_blocks,
                                     MissRuns& misses) const {
  int32_t index = misses.end() / block_tokens_;
  for (; index < sequence.num_reusable_blocks(); ++index) {
    const Node* node = Find(sequence.chain_keys()[index]);
    if (node == nullptr) break;
    const int32_t end = (index + 1) * block_tokens_;
    if (node->expired) {
      misses.Until(end, MissReason::kExpired);
    } else if (!sequence.has_state()) {
      misses.Until(end, MissReason::kEvicted);
    } else if (node->had_checkpoint) {
      misses.Until(
          end, index < attention_blocks ? MissReason::kCheckpointEvicted : MissReason::kEvicted);
    }
  }
  misses.Until(std::min(index, attention_blocks) * block_tokens_, MissReason::kNoCheckpoint);
  misses.Until(index * block_tokens_, MissReason::kEvicted);
  return index;
}

// Whether earlier sequences reached block `index`, and all filled it. This one may continue any
// that ended there.
bool PromptHistory::AllWentOnPast(const Sequence& sequence, int32_t index) const {
  const Node* parent = Find(ParentKey(sequence, index));
  if (parent == nullptr) return false;
  bool any = false;
  for (const Id id : parent->children) {
    const auto entry = nodes_.find(id);
    if (entry == nodes_.end() || entry->second->expired) continue;
    if (std::ssize(entry->second->tokens) < block_tokens_) return false;
    any = true;
  }
  return any;
}

// The furthest that an earlier sequence went along with block `index`. Of two that went as far, one
// that ended there counts before one that went on otherwise.
PromptHistory::Match PromptHistory::MatchBlock(const Sequence& sequence, int32_t index) const {
  const Node* parent = Find(ParentKey(sequence, index));
  if (parent == nullptr) return {};
  const std::span<const Token> rest = sequence.tokens().subspan(size_t{1} * index * block_tokens_);
  const Sketch sketch = index == 0 ? SketchOf(sequence.tokens()) : Sketch();
  std::optional<Match> best;
  for (const Id id : parent->children) {
    const auto entry = nodes_.find(id);
    if (entry == nodes_.end() || entry->second->expired) continue;
    const Node& child = *entry->second;
    const auto [ours, theirs] = std::ranges::mismatch(rest, child.tokens);
    const Match match{static_cast<int32_t>(ours - rest.begin()),
                      ours != rest.end() && theirs != child.tokens.end()};
    // Any two chats begin with a few of the same tokens, which does not make them versions of one.
    if (index == 0 && match.diverges && !Resemble(sketch, child.sketch)) continue;
    if (!best ||
        std::pair(match.tokens, !match.diverges) > std::pair(best->tokens, !best->diverges)) {
      best = match;
    }
  }
  return best.value_or(Match{});
}

}  // namespace kvkeep
