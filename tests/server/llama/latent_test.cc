// What a model with latent attention (MLA) stores.
#include <gtest/gtest.h>

#include <algorithm>

#include "lib/memory/buffer.h"
#include "server/llama/test_models.h"

namespace kvkeep {
namespace {

// The bytes that a block's worth of tokens changes, in a block that has room to spare.
int64_t BytesWritten(Executor& executor) {
  const Layout& layout = executor.info().layout;
  const kernels::Buffer block(4 * layout.BlockBytes(0, 0));
  // As a pair, these are a NaN, which is never stored.
  std::ranges::fill(block.bytes(), std::byte{0xFF});
  std::byte* const page = block.bytes().data();
  const PageTable table(&page, 1);
  const std::vector<Token> tokens = SomeTokens(layout.block_tokens(), 1);
  const StepSequence sequence{.tokens = tokens, .page_tables = {&table, 1}, .wants_logits = true};
  Must(executor.Execute({&sequence, 1}));
  const std::span halves(reinterpret_cast<const uint16_t*>(page), block.bytes().size() / 2);
  return 2 * std::ranges::count_if(halves, [](uint16_t half) { return half != 0xFFFF; });
}

TEST(LatentTest, OnlyTheLatentAndItsRotaryPartAreStored) {
  constexpr int64_t kLayerBytes = 2 * (int64_t{64} + 16);
  const auto model = Must(Model::Load(ModelPath("deepseek2")));
  const auto executor = Must(model->CreateExecutor(kRoomyOptions));
  EXPECT_EQ(executor->info().layout.layers().at(0).shape.bytes_per_token(), kLayerBytes);
  EXPECT_EQ(BytesWritten(*executor), kLayerBytes * 2 * 16);
  EXPECT_FALSE(model->expands_latent());
}

TEST(LatentTest, AFileThatExpandsTheLatentIsRecognised) {
  constexpr int64_t kLayerBytes = 2 * (int64_t{48} + 32) * 4;
  const auto model = Must(Model::Load(ModelPath("deepseek2-expanded")));
  EXPECT_EQ(BytesWritten(*Must(model->CreateExecutor(kRoomyOptions))), kLayerBytes * 2 * 16);
  EXPECT_TRUE(model->expands_latent());
  EXPECT_FALSE(Must(Model::Load(ModelPath("llama")))->expands_latent());
}

}  // namespace
}  // namespace kvkeep
