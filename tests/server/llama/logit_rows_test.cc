// Logits of several tokens of a sequence, from one step.
#include <gtest/gtest.h>

#include "lib/memory/buffer.h"
#include "server/llama/test_models.h"

namespace kvkeep {
namespace {

TEST(LogitRowsTest, AreThoseOfTheLastTokensRunOneByOne) {
  const auto model = Must(Model::Load(ModelPath("qwen3moe")));
  const auto executor = Must(model->CreateExecutor(kRoomyOptions));
  const std::vector<Token> tokens = SomeTokens(13, 1);
  const std::vector<Logits> expected = RunInChunks(*executor, tokens, 1);

  const kernels::Buffer block(executor->info().layout.BlockBytes(0, 0));
  std::byte* const page = block.bytes().data();
  const PageTable table(&page, 1);
  StepSequence sequence{.tokens = tokens, .page_tables = {&table, 1}, .wants_logits = true};
  for (const int32_t count : {5, 13, 1}) {
    sequence.logit_rows = count;
    std::vector<Logits> actual;
    for (const auto row : Must(executor->Execute({&sequence, 1}))) {
      actual.emplace_back(row.begin(), row.end());
    }
    EXPECT_EQ(actual, std::vector(expected.end() - count, expected.end()));
  }
  for (const int32_t count : {0, 14}) {
    sequence.logit_rows = count;
    EXPECT_FALSE(executor->Execute({&sequence, 1}));
  }
}

}  // namespace
}  // namespace kvkeep
