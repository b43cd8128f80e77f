// An index built from an engine's KV events alone. It fails the test on any event that some router
// would lose: a block before its parent, one that is stored twice, or one that outlasts its parent.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "kvkeep/kv_events.h"

namespace kvkeep {

class RouterIndex final : public KvEventSink {
 public:
  struct Block {
    bool operator==(const Block&) const = default;

    std::vector<Token> prefix;  // To its end.
    std::set<KvMedium> media;
    uint64_t parent = 0;
  };

  explicit RouterIndex(std::set<std::string> tenants = {""}) { set_tenants(std::move(tenants)); }

  void set_tenants(std::set<std::string> tenants) {
    tenants_ = std::make_shared<const std::set<std::string>>(std::move(tenants));
  }
  std::shared_ptr<const std::set<std::string>> tenants() override { return tenants_; }

  void Publish(KvEventBatch batch) override {
    erasures += batch.erases ? 1 : 0;
    for (const KvEvent& event : batch.events) {
      EXPECT_FALSE(event.block_hashes.empty());
      event.kind == KvEvent::Kind::kStored ? Store(event) : Remove(event);
    }
    for (const auto& [hash, block] : blocks) {
      EXPECT_TRUE(block.parent == 0 || blocks.contains(block.parent)) << "an orphan was left";
    }
  }

  // The media of the blocks that a router would match, a letter for each: the fastest of (p)ool,
  // (r)am and (d)isk.
  std::string Match(const std::vector<Token>& prompt) const {
    std::map<size_t, char> found;
    for (const auto& [hash, block] : blocks) {
      if (std::ranges::mismatch(block.prefix, prompt).in1 != block.prefix.end()) continue;
      found[block.prefix.size()] = "prd"[static_cast<size_t>(*block.media.begin())];
    }
    std::string letters;
    for (const auto& [tokens, letter] : found) letters += letter;
    return letters;
  }

  std::map<uint64_t, Block> blocks;
  int32_t erasures = 0;

 private:
  void Store(const KvEvent& event) {
    uint64_t parent = event.parent_hash.value_or(0);
    ASSERT_TRUE(parent == 0 || blocks.contains(parent)) << "a block came before its parent";
    std::vector<Token> prefix = parent == 0 ? std::vector<Token>() : blocks[parent].prefix;
    const int64_t block_tokens = std::ssize(event.tokens) / std::ssize(event.block_hashes);
    auto tokens = event.tokens.begin();
    for (const uint64_t hash : event.block_hashes) {
      prefix.insert(prefix.end(), tokens, tokens + block_tokens);
      tokens += block_tokens;
      Block& block = blocks[hash];
      block.prefix = prefix;
      block.parent = std::exchange(parent, hash);
      EXPECT_TRUE(block.media.insert(event.medium).second) << "a block was stored twice";
    }
  }

  void Remove(const KvEvent& event) {
    for (const uint64_t hash : event.block_hashes) {
      EXPECT_EQ(blocks[hash].media.erase(event.medium), 1) << "an absent block was removed";
      if (blocks[hash].media.empty()) blocks.erase(hash);
    }
  }

  std::shared_ptr<const std::set<std::string>> tenants_;
};

}  // namespace kvkeep
