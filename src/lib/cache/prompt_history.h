// What was computed lately, whether or not it is still cached, so that a miss has a reason. It is a
// tree of blocks under each scope's root key, and so no scope can meet another's. The least
// recently used go first, tails before heads. Not thread-safe.
#pragma once

#include <chrono>
#include <cstdint>
#include <list>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "kvkeep/explanation.h"
#include "lib/base/instant.h"
#include "lib/cache/sequence.h"

namespace kvkeep {

// Builds the runs of an Explanation, from the end of a hit onwards.
class MissRuns {
 public:
  explicit MissRuns(int32_t cached_tokens) : end_(cached_tokens) {}

  // Gives `reason` to the tokens before `end` that have none yet.
  void Until(int32_t end, MissReason reason, int32_t diverged_at = 0);

  int32_t end() const { return end_; }
  const std::vector<Miss>& runs() const { return runs_; }

 private:
  int32_t end_;
  std::vector<Miss> runs_;
};

class PromptHistory {
 public:
  // A `ttl` of 0 is for ever.
  PromptHistory(int32_t block_tokens, int64_t capacity_bytes, std::chrono::milliseconds ttl);

  // Notes the computed tokens of a sequence that has a scope. `now` never decreases.
  void Record(const Sequence& sequence, int32_t prompt_tokens, Instant now);

  // Why the sequence's tokens from `cached_tokens` on are not cached. It has a scope. With
  // recurrent state, `attention_blocks` is the prefix that lacked nothing but a checkpoint.
  std::vector<Miss> Explain(const Sequence& sequence, int32_t cached_tokens,
                            int32_t attention_blocks = 0) const;

  // The same from whole blocks alone. It compares no tokens, so it cannot confirm a guess at the
  // next one of an earlier prompt.
  std::vector<Miss> ExplainByBlocks(const Sequence& sequence, int32_t cached_tokens,
                                    int32_t attention_blocks = 0) const;

  // The sequence's reusable blocks that earlier ones began with.
  struct SharedPrefix {
    int32_t blocks = 0;
    bool parts = false;  // One of those went on otherwise, for a block or more.
  };
  SharedPrefix FindSharedPrefix(const Sequence& sequence) const;

  // Blocks that are past the TTL lose their tokens, and keep only their place in the tree.
  void Expire(Instant now);

  void Forget(uint32_t owner_id);
  void Clear();

  int64_t bytes() const { return bytes_; }

 private:
  // The start of a key. Keys depend on a secret, so nobody can make two of these equal.
  using Id = uint64_t;
  using Sketch = std::vector<uint32_t>;

  // A root, a full block, or the fewer tokens that a sequence ended with.
  struct Node {
    Id id = 0;
    uint32_t owner_id = 0;
    bool expired = false;
    bool had_checkpoint = false;  // At its end.
    Instant used_at;
    std::vector<Token> tokens;
    Sketch sketch;             // Of a first block: of the last prompt that began with it.
    std::vector<Id> children;  // The newest few.
  };
  using Order = std::list<Node>;  // The least recently used first.

  struct Match {
    int32_t tokens = 0;
    bool diverges = false;
  };

  static int64_t BytesOf(const Node& node);
  const Node* Find(const Digest& key) const;
  Node& Use(Id id, uint32_t owner_id, Instant now);
  void Remove(Order& order, Order::iterator node);
  int32_t AddLostBlocks(const Sequence& sequence, int32_t attention_blocks, MissRuns& misses) const;
  bool AllWentOnPast(const Sequence& sequence, int32_t index) const;
  Match MatchBlock(const Sequence& sequence, int32_t index) const;

  const int32_t block_tokens_;
  const int64_t capacity_bytes_;
  const std::chrono::milliseconds ttl_;
  Order expired_;  // All older than those that are live.
  Order live_;
  std::unordered_map<Id, Order::iterator> nodes_;
  int64_t bytes_ = 0;
};

}  // namespace kvkeep
