#include "lib/cache/block_keys.h"

#include <gtest/gtest.h>

#include <set>
#include <vector>

#include "support/fake_executor.h"

namespace kvkeep {
namespace {

const std::vector<Token> kTokens = {1, 2, 3};

TEST(BlockKeys, EveryInputChangesTheKey) {
  const Digest model = ModelKey("weights", "avx2", FakeLayout());
  const Digest root = RootKey(model, Digest{1}, "bc");
  const auto key_of_model = [](const Digest& other) {
    return ChainKey(RootKey(other, Digest{1}, "bc"), kTokens);
  };
  const std::vector<Digest> keys = {
      ChainKey(root, kTokens),
      ChainKey(root, std::vector<Token>{1, 2, 4}),
      ChainKey(ChainKey(root, kTokens), kTokens),
      GroupKey(ChainKey(root, kTokens), 1),
      ChainKey(RootKey(model, Digest{1}, "c"), kTokens),
      ChainKey(RootKey(model, Digest{1}, ""), kTokens),
      ChainKey(RootKey(model, Digest{2}, "bc"), kTokens),
      key_of_model(ModelKey("other", "avx2", FakeLayout())),
      key_of_model(ModelKey("weights", "neon", FakeLayout())),
      key_of_model(ModelKey("weights", "avx2", FakeLayout({{}}, 32))),
      key_of_model(ModelKey("weights", "avx2", FakeLayout({{AttentionSpan::Kind::kSliding, 8}}))),
  };
  EXPECT_EQ(std::set(keys.begin(), keys.end()).size(), keys.size());
  EXPECT_EQ(key_of_model(model), keys[0]);
}

// The value is Python's hashlib.blake2b(digest_size=32) of the same length-prefixed fields.
TEST(BlockKeys, AreTheSameInEveryProcess) {
  EXPECT_EQ(ToHex(ChainKey(Digest{}, kTokens)),
            "0cb3ac0dfb3a5cbfbab2a32c7d8582c41178b2e37169d79c9d5d6091a684b28d");
}

}  // namespace
}  // namespace kvkeep
