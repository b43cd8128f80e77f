// A block that is evicted for a load is overwritten and not zeroed. If the load does not get to it,
// its bytes must still outlive neither the load nor an erasure.
#include <gmock/gmock.h>

#include <algorithm>
#include <chrono>
#include <memory>
#include <set>

#include "lib/engine/factory.h"
#include "support/fake_engine.h"
#include "support/prompts.h"

namespace kvkeep {
namespace {

// The pool is full of the blocks of the tenant "evicted", and the disk has those of "restored".
class EvictedBytes : public testing::Test, public Executor {
 protected:
  EvictedBytes() {
    const EngineOptions options{.kv_cache_bytes = BytesFor(512)};
    const FakeTiers tiers{.disk = std::make_shared<FakeStorage>()};
    engine =
        EngineFactory::Create(*this, options, FakeBackends(FakeLayout(), {}, tiers, io)).value();
    for (const char* tenant : {"restored", "evicted"}) RunToEnd(*Submit(tenant));
  }

  const ModelInfo& info() const override { return model.info(); }

  Result<std::vector<std::span<const float>>> Execute(std::span<const StepSequence> step) override {
    for (std::byte* page : step.front().page_tables.front()) pages.insert(page);
    return model.Execute(step);
  }

  std::shared_ptr<Reply> Submit(const char* tenant) {
    auto reply = std::make_shared<Reply>();
    Request request{.prompt = prompt, .max_tokens = 4, .tenant = tenant};
    request.decoder = std::make_unique<GreedyDecoder>(reply);
    reply->id = engine->Submit(std::move(request)).value();
    return reply;
  }

  // No I/O runs.
  void Step() { engine->Step(io.now += std::chrono::milliseconds(1)); }

  void RunToEnd(const Reply& reply) {
    while (!reply.outcome) {
      Step();
      io.Run();
    }
  }

  std::shared_ptr<Reply> StartLoad() {
    std::shared_ptr<Reply> reply = Submit("restored");
    Step();
    EXPECT_EQ(engine->stats().held_bytes, BytesFor(496));
    EXPECT_EQ(PagesWithBytes(), 31);
    return reply;
  }

  void ExpectAWholeHit(const Reply& reply) {
    RunToEnd(reply);
    EXPECT_EQ(reply.outcome.value_or(Outcome()).cached_tokens, 496);
    EXPECT_EQ(reply.tokens, model.Expected(prompt, 4));
  }

  int64_t PagesWithBytes() const {
    return std::ranges::count_if(pages, [](const std::byte* page) {
      return std::count(page, page + BytesFor(16), std::byte{0}) < BytesFor(16);
    });
  }

  const std::vector<Token> prompt = Prompt(1, 500);
  FakeExecutor model;
  FakeIo io;
  std::set<const std::byte*> pages;  // All that the model has seen.
  std::unique_ptr<Engine> engine;
};

TEST_F(EvictedBytes, GoInAnErasureWhileTheLoadHangs) {
  const auto reply = StartLoad();
  engine->Erase("evicted", [](const ErasureReport&) {});
  Step();
  EXPECT_EQ(PagesWithBytes(), 0);
  ExpectAWholeHit(*reply);
}

TEST_F(EvictedBytes, GoInAResetWhileTheLoadHangs) {
  const auto reply = StartLoad();
  engine->ResetPrefixCache([] {});
  Step();
  EXPECT_EQ(PagesWithBytes(), 0);
  ExpectAWholeHit(*reply);
}

TEST_F(EvictedBytes, GoWhenTheLoadIsCancelled) {
  engine->Cancel(StartLoad()->id);
  Step();
  EXPECT_EQ(engine->stats().cached_bytes, BytesFor(16));  // One was not evicted.
  EXPECT_EQ(PagesWithBytes(), 1);
}

TEST_F(EvictedBytes, AnErasureSparesWhatHasArrived) {
  const auto reply = StartLoad();
  io.Run();
  engine->Erase("evicted", [](const ErasureReport&) {});
  ExpectAWholeHit(*reply);
}

}  // namespace
}  // namespace kvkeep
