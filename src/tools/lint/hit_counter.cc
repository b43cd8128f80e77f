#include "tools/lint/hit_counter.h"

#include <algorithm>
#include <string_view>

#include "tools/lint/hash.h"

namespace kvkeep::lint {
namespace {

uint64_t ChainTokens(uint64_t parent, std::span<const Token> tokens) {
  return Chain(parent,
               std::string_view(reinterpret_cast<const char*>(tokens.data()), tokens.size_bytes()));
}

}  // namespace

Blocks::Blocks(uint64_t scope, std::span<const Token> prompt, int32_t block_tokens)
    : tokens(std::ssize(prompt)), keys{scope} {
  for (; std::ssize(prompt) >= block_tokens; prompt = prompt.subspan(block_tokens)) {
    keys.push_back(ChainTokens(keys.back(), prompt.first(block_tokens)));
  }
}

int32_t HitCounter::Add(const Blocks& prompt) {
  const auto known = std::partition_point(prompt.keys.begin() + 1, prompt.keys.end(),
                                          [&](uint64_t key) { return keys_.contains(key); });
  keys_.insert(known, prompt.keys.end());
  // The last token is always computed.
  const int32_t blocks =
      std::min<int32_t>(known - prompt.keys.begin() - 1, (prompt.tokens - 1) / block_tokens_);
  const int32_t cached_tokens = blocks * block_tokens_;
  usage_.prompt_tokens += prompt.tokens;
  usage_.cached_tokens += cached_tokens;
  return cached_tokens;
}

void ReplyCounter::Add(std::span<const Token> prompt, const Blocks& blocks, int32_t cached_tokens) {
  const std::span<const Token> rest = prompt.subspan(cached_tokens);
  for (int32_t tail = 0; tail < std::min<int32_t>(block_tokens_, std::ssize(rest)); ++tail) {
    const uint64_t key = ChainTokens(blocks.keys[cached_tokens / block_tokens_], rest.first(tail));
    if (!whole_prompts_.contains(key)) continue;
    const auto end = std::find_if(rest.begin() + tail, rest.end(),
                                  [&](Token token) { return vocabulary_.EndsGeneration(token); });
    const int64_t reply_blocks = end == rest.end() ? 0 : (end - rest.begin()) / block_tokens_;
    extra_cached_tokens_ += reply_blocks * block_tokens_;
    break;
  }
  whole_prompts_.insert(
      ChainTokens(blocks.keys.back(), prompt.last(prompt.size() % block_tokens_)));
}

}  // namespace kvkeep::lint
