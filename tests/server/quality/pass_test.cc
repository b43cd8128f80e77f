#include "server/quality/pass.h"

#include <gtest/gtest.h>

#include <span>
#include <vector>

#include "support/fake_executor.h"

namespace kvkeep::quality {
namespace {

// The fake aborts on a state that is of another position.
TEST(Pass, AStepMayReplaceTheLastOneOfAModelWithRecurrentLayers) {
  for (const Layout& layout : {HybridFakeLayout(), RecurrentFakeLayout()}) {
    FakeExecutor executor(layout);
    const std::vector<Token> start(20, 7);
    const auto logits_after = [&](Pass& pass, Token token) {
      const LogitRows rows = pass.Run({&token, 1}, 20, /*wants_logits=*/true).value();
      return std::vector(rows.front().begin(), rows.front().end());
    };
    Pass whole(executor, 32);
    ASSERT_TRUE(whole.Run(start, {0, 20}));
    const std::vector<float> expected = logits_after(whole, 2);

    Pass reused(executor, 32);
    for (const Stretch stretch : {Stretch{0, 5}, {0, 9}, {9, 12}, {9, 20}}) {
      ASSERT_TRUE(reused.Run(start, stretch));
    }
    EXPECT_NE(logits_after(reused, 1), expected);
    EXPECT_EQ(logits_after(reused, 2), expected);
  }
}

}  // namespace
}  // namespace kvkeep::quality
