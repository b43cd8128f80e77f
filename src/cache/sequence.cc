#include "cache/sequence.h"

#include <algorithm>
#include <utility>

#include "base/check.h"
#include "cache/block_keys.h"

namespace kvkeep {

Sequence::Sequence(KvCache& cache, std::optional<CacheScope> scope, std::vector<Token> tokens)
    : cache_(&cache),
      scope_(scope),
      tokens_(std::move(tokens)),
      tables_(cache.layout().groups().size()) {
  ExtendKeys();
}

int32_t Sequence::num_reusable_blocks() const {
  return scope_ ? std::max(num_tokens() - 1, 0) / block_tokens() : 0;
}

void Sequence::Append(Token token) {
  tokens_.push_back(token);
  ExtendKeys();
}

int32_t Sequence::LongestPrefix(const std::function<bool(const BlockKey&)>& has) const {
  if (num_remaining_tokens() <= 1) return 0;
  const int32_t end = num_reusable_blocks() + (tail_key_ ? 1 : 0);
  std::vector<int32_t> last_miss(num_groups(), -1);
  int32_t longest = 0;
  for (int32_t index = num_computed_tokens_ / block_tokens(); index < end; ++index) {
    bool usable = true;
    for (int32_t group = 0; group < num_groups(); ++group) {
      if (!has(KeyOf(group, index))) last_miss[group] = index;
      // No prefix gets past a miss that even the longest one would see.
      if (last_miss[group] >= FirstVisibleBlock(group, PrefixTokens(end))) return longest;
      usable &= last_miss[group] < FirstVisibleBlock(group, PrefixTokens(index + 1));
    }
    if (usable) longest = index + 1;
  }
  return longest;
}

int32_t Sequence::LongestCachedPrefix() const {
  return LongestPrefix(
      [this](const BlockKey& key) { return cache_->pool().Find(key).has_value(); });
}

int32_t Sequence::PrefixTokens(int32_t prefix_blocks) const {
  return std::min(prefix_blocks * block_tokens(), num_tokens() - 1);
}

void Sequence::ForEachNeededBlock(int32_t prefix_blocks, const BlockVisitor& visit) const {
  for (int32_t index = num_computed_tokens_ / block_tokens(); index < prefix_blocks; ++index) {
    for (int32_t group = 0; group < num_groups(); ++group) {
      if (index < FirstVisibleBlock(group, PrefixTokens(prefix_blocks))) continue;
      visit(group, index, KeyOf(group, index));
    }
  }
}

void Sequence::AdoptCachedPrefix() {
  const int32_t prefix_blocks = LongestCachedPrefix();
  if (prefix_blocks == 0) return;
  BlockPool& pool = cache_->pool();
  for (BlockTable& table : tables_) {
    table.resize(num_computed_tokens_ / block_tokens());  // Drops a part-filled block.
    table.resize(prefix_blocks);
  }
  ForEachNeededBlock(prefix_blocks, [&](int32_t group, int32_t index, const BlockKey& key) {
    tables_[group][index] = pool.Acquire(*pool.Find(key));
  });
  AdvanceTo(PrefixTokens(prefix_blocks));
}

bool Sequence::Reserve(int32_t count) {
  KVKEEP_CHECK(count > 0 && count <= num_remaining_tokens());
  BlockPool& pool = cache_->pool();
  const Layout& layout = cache_->layout();
  const int32_t first = num_computed_tokens_ / block_tokens();
  const int32_t end = layout.BlocksFor(num_computed_tokens_ + count);
  const bool continues_block = first < num_blocks();

  int64_t bytes = 0;
  for (int32_t group = 0; group < num_groups(); ++group) {
    const bool copies = continues_block && pool.holders(tables_[group][first].id()) > 1;
    if (copies) bytes += layout.BlockBytes(group, first);
    for (int32_t index = num_blocks(); index < end; ++index) {
      bytes += layout.BlockBytes(group, index);
    }
  }
  if (bytes > pool.available_bytes()) return false;

  for (int32_t group = 0; group < num_groups(); ++group) {
    BlockTable& table = tables_[group];
    if (continues_block) pool.MakeWritable(table[first]);
    for (auto index = static_cast<int32_t>(table.size()); index < end; ++index) {
      table.push_back(pool.Allocate(SizeClassOf(layout, group, index)));
    }
  }
  return true;
}

void Sequence::Unreserve() {
  for (BlockTable& table : tables_) table.resize(cache_->layout().BlocksFor(num_computed_tokens_));
}

void Sequence::Commit(int32_t count) {
  const int32_t computed = num_computed_tokens_ + count;
  KVKEEP_CHECK(computed <= num_tokens() && computed <= num_blocks() * block_tokens());
  if (computed == num_tokens()) tail_key_.reset();
  const int32_t end = scope_ ? computed / block_tokens() : 0;
  for (int32_t index = num_computed_tokens_ / block_tokens(); index < end; ++index) {
    PublishBlock(index);
  }
  AdvanceTo(computed);
}

void Sequence::Release() {
  // Last block first, across groups: eviction follows this order, and a tail is useless without
  // its head.
  while (!tables_.empty() && num_blocks() > 0) {
    for (BlockTable& table : tables_) table.pop_back();
  }
  num_computed_tokens_ = 0;
}

void Sequence::Suspend() {
  if (scope_ && num_remaining_tokens() == 1 && num_computed_tokens_ % block_tokens() != 0) {
    const int32_t index = num_reusable_blocks();
    tail_key_ =
        ChainKey(index == 0 ? scope_->root_key : chain_keys_[index - 1],
                 tokens().first(num_computed_tokens_).last(num_computed_tokens_ % block_tokens()));
    PublishBlock(index);
  }
  Release();
}

void Sequence::Rewind(int32_t num_tokens) {
  Release();
  tokens_.resize(num_tokens);
  chain_keys_.resize(std::min<size_t>(chain_keys_.size(), num_tokens / block_tokens()));
  tail_key_.reset();
}

void Sequence::LeaveScope() {
  scope_.reset();
  chain_keys_.clear();
  tail_key_.reset();
}

Sequence Sequence::Fork() const {
  Sequence fork(*cache_, scope_, {});
  fork.tokens_ = tokens_;
  fork.chain_keys_ = chain_keys_;
  fork.num_computed_tokens_ = num_computed_tokens_;
  const int32_t blocks = cache_->layout().BlocksFor(num_computed_tokens_);
  for (int32_t group = 0; group < num_groups(); ++group) {
    for (int32_t index = 0; index < blocks; ++index) {
      fork.tables_[group].push_back(tables_[group][index].Share());
    }
  }
  return fork;
}

int32_t Sequence::FirstVisibleBlock(int32_t group, int32_t position) const {
  return cache_->layout().groups()[group].span.FirstVisible(position) / block_tokens();
}

BlockKey Sequence::KeyOf(int32_t group, int32_t index) const {
  const bool is_tail = tail_key_ && index == num_reusable_blocks();
  return GroupKey(is_tail ? *tail_key_ : chain_keys_[index], group);
}

void Sequence::PublishBlock(int32_t index) {
  for (int32_t group = 0; group < num_groups(); ++group) {
    cache_->pool().Publish(tables_[group][index], KeyOf(group, index), scope_->owner);
  }
}

void Sequence::ExtendKeys() {
  if (scope_) ExtendChain(scope_->root_key, tokens_, block_tokens(), chain_keys_);
}

void Sequence::AdvanceTo(int32_t num_computed_tokens) {
  for (int32_t group = 0; group < num_groups(); ++group) {
    const int32_t was_first = FirstVisibleBlock(group, num_computed_tokens_);
    for (int32_t index = FirstVisibleBlock(group, num_computed_tokens); index > was_first;
         --index) {
      tables_[group][index - 1].Reset();
    }
  }
  num_computed_tokens_ = num_computed_tokens;
}

}  // namespace kvkeep
