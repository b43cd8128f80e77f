// What a cache that never evicts would give to prompts that come one after another.
#pragma once

#include <cstdint>
#include <span>
#include <unordered_set>
#include <vector>

#include "kvkeep/token.h"
#include "server/llama/vocabulary.h"

namespace kvkeep::lint {

struct Usage {
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;

  int64_t missed_tokens() const { return prompt_tokens - cached_tokens; }
  double hit_rate() const { return static_cast<double>(cached_tokens) / prompt_tokens; }
};

// A prompt, as far as a cache cares.
struct Blocks {
  Blocks(uint64_t scope, std::span<const Token> prompt, int32_t block_tokens);

  int32_t tokens;
  std::vector<uint64_t> keys;  // Of the empty prefix, and then of each that is whole blocks.
};

class HitCounter {
 public:
  explicit HitCounter(int32_t block_tokens) : block_tokens_(block_tokens) {}

  // Returns the tokens that hit.
  int32_t Add(const Blocks& prompt);

  const Usage& usage() const { return usage_; }

 private:
  const int32_t block_tokens_;
  std::unordered_set<uint64_t> keys_;
  Usage usage_;
};

// The server also caches what it generates. This counts the hits that adds, if what follows an
// earlier prompt in a later one is the reply to it.
class ReplyCounter {
 public:
  // Borrows `vocabulary`.
  ReplyCounter(const Vocabulary& vocabulary, int32_t block_tokens)
      : vocabulary_(vocabulary), block_tokens_(block_tokens) {}

  // `cached_tokens` are the prompt's hits without replies.
  void Add(std::span<const Token> prompt, const Blocks& blocks, int32_t cached_tokens);

  int64_t extra_cached_tokens() const { return extra_cached_tokens_; }

 private:
  const Vocabulary& vocabulary_;
  const int32_t block_tokens_;
  std::unordered_set<uint64_t> whole_prompts_;
  int64_t extra_cached_tokens_ = 0;
};

}  // namespace kvkeep::lint
