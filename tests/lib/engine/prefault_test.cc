// How much of the pool is resident after a start on a cold disk, and on a warm one.
#include <gtest/gtest.h>

#include <memory>
#include <span>
#include <vector>

#include "kvkeep/engine.h"
#include "support/fake_engine.h"
#include "support/prompts.h"
#include "support/resident.h"
#include "support/temp_dir.h"

namespace kvkeep {
namespace {

// The first block that a new pool hands out is at its start.
class PoolFinder final : public Executor {
 public:
  const ModelInfo& info() const override { return fake_.info(); }

  Result<std::vector<std::span<const float>>> Execute(std::span<const StepSequence> step) override {
    if (start_ == nullptr) start_ = step.front().page_tables.front().front();
    return fake_.Execute(step);
  }

  std::span<std::byte> Mebibytes(int64_t first, int64_t end) const {
    return {start_ + (first << 20), start_ + (end << 20)};
  }

 private:
  FakeExecutor fake_{FakeLayout({{}}, 16, 16 << 10)};  // 64 tokens take a mebibyte.
  std::byte* start_ = nullptr;
};

TEST(Prefault, AStartMakesAsMuchOfThePoolResidentAsTheDiskHolds) {
  if (!CanPrefault()) GTEST_SKIP() << "it needs Linux 5.14";
  const TempDir root;
  const EngineOptions options{.kv_cache_bytes = 32 << 20,
                              .tiers = {.disk_directory = root.path() / "cache",
                                        .disk_bytes = 64 << 20,
                                        .state_directory = root.path() / "state"}};
  for (const bool is_warm : {false, true}) {
    PoolFinder executor;
    const std::unique_ptr<Engine> engine = Engine::Create(executor, options).value();
    const auto ask = [&](int32_t tokens) {
      const auto reply = std::make_shared<Reply>();
      ASSERT_TRUE(engine->Submit({.prompt = Prompt(1, tokens),
                                  .max_tokens = 1,
                                  .decoder = std::make_unique<GreedyDecoder>(reply)}));
      while (!reply->outcome) engine->Step(Engine::Clock::now());
    };
    ask(2);
    if (is_warm) {
      EXPECT_TRUE(BecomesResident(executor.Mebibytes(0, 6)));
      EXPECT_EQ(ResidentBytes(executor.Mebibytes(10, 32)), 0);
    } else {
      // The first block may reach into a second huge page.
      EXPECT_EQ(ResidentBytes(executor.Mebibytes(4, 32)), 0);
      ask(8 * 64 + 1);
    }
  }
}

}  // namespace
}  // namespace kvkeep
