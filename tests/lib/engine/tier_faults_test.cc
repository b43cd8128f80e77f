// A damaged, slow or absent tier is a counted miss, and costs no more than the timeout.
#include <gmock/gmock.h>

#include <chrono>
#include <iterator>

#include "support/every_tier.h"
#include "support/prompts.h"

namespace kvkeep {
namespace {

using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""s;

const std::vector<Token> kPrompt = Prompt(1, 2000);
// Blocks of 256 KiB, so that a load takes many reads.
const Layout kLayout = FakeLayout({{}}, 16, 16384);

class Faults : public TierTest {
 protected:
  // Leaves kPrompt in the store, and an engine that has timed a prefill and has an empty pool.
  void Prepare(const Layout& layout = FakeLayout()) {
    Start(2048, FakeExecutor(layout));
    cold_time = TimeToAsk().first;
    fake->RunFor(100ms);
    fake->engine().ResetPrefixCache([] {});
    fake->Step();
  }

  std::pair<Instant::duration, Outcome> TimeToAsk() {
    const Instant start = fake->io().now;
    const Outcome outcome = fake->Ask(kPrompt, 1);
    return {fake->io().now - start, outcome};
  }

  int32_t CachedWithAnEmptyPool() {
    fake->engine().ResetPrefixCache([] {});
    fake->Step();
    return fake->Ask(kPrompt).cached_tokens;
  }

  void ExpectHitsToResume() {
    storage->down = storage->full = storage->reads_find_nothing = false;
    fake->io().read_delay = {};
    fake->RunFor(4s);
    EXPECT_EQ(CachedWithAnEmptyPool(), 1984);
  }

  Instant::duration cold_time{};
};

INSTANTIATE_TEST_SUITE_P(Each, Faults, kEveryStore);

TEST_P(Faults, ADamagedBlockIsDroppedAndWrittenAgain) {
  Prepare();
  storage->blocks.begin()->second.payload[100] ^= std::byte{1};
  EXPECT_GE(fake->Ask(kPrompt).cached_tokens, 1984 - 512);
  EXPECT_LE(tier().errors, 1);
  for (auto& [id, entry] : storage->blocks) entry.payload[100] ^= std::byte{1};
  EXPECT_EQ(CachedWithAnEmptyPool(), 0);
  EXPECT_GE(tier().errors, 124);
  ExpectHitsToResume();
}

TEST_P(Faults, SwappedBlocksDoNotOpen) {
  Prepare();
  for (auto entry = storage->blocks.begin(); std::next(entry) != storage->blocks.end(); ++entry) {
    std::swap(entry->second, std::next(entry)->second);
  }
  EXPECT_EQ(fake->Ask(kPrompt).cached_tokens, 0);
  EXPECT_EQ(tier().missed_blocks, 124);
}

TEST_P(Faults, AnAbsentStoreCostsNothing) {
  Prepare();
  storage->down = true;
  const auto [time, outcome] = TimeToAsk();
  EXPECT_EQ(outcome.cached_tokens, 0);
  EXPECT_LE(time, cold_time + 5ms);
  EXPECT_GT(tier().errors, 0);
  EXPECT_THAT(fake->notices(), testing::HasSubstr("down"));
  ExpectHitsToResume();
}

TEST_P(Faults, AStoreThatListsBlocksAndHasNoneIsNotAskedForEver) {
  Prepare();
  storage->reads_find_nothing = true;
  EXPECT_LE(TimeToAsk().first, cold_time + 20ms);
  EXPECT_GE(tier().missed_blocks, 124);
  ExpectHitsToResume();
}

TEST_P(Faults, AFullStoreStillGivesWhatItHas) {
  Prepare();
  storage->full = true;
  fake->Ask(Prompt(2, 2040));
  EXPECT_GT(tier().unwritten_blocks, 0);
  EXPECT_EQ(fake->Ask(kPrompt).cached_tokens, 1984);
}

TEST_P(Faults, AnyPaceCostsAtMostTheTimeout) {
  for (const auto delay : {10ms, 30ms, 100ms, 240ms, 1000ms, 1000'000ms}) {
    SCOPED_TRACE(delay.count());
    *storage = {};
    Prepare(kLayout);
    fake->io().read_delay = delay;
    const auto [time, outcome] = TimeToAsk();
    EXPECT_LE(time, cold_time + 255ms);
    EXPECT_EQ(outcome.cached_tokens == 1984, delay <= 30ms);
    EXPECT_EQ(tier().errors > 0, delay > 30ms);
    ExpectHitsToResume();
  }
}

TEST_P(Faults, ALateAnswerTouchesNoPage) {
  Prepare();
  fake->io().read_delay = 1000s;
  const auto first = fake->Submit(kPrompt, 1);
  fake->RunFor(2ms);
  EXPECT_EQ(fake->stats().held_bytes, BytesFor(1984));
  fake->engine().Cancel(first->id);
  const auto second = fake->Submit(Prompt(2, 2000), 40);
  while (second->tokens.empty()) fake->Step();
  fake->io().read_delay = {};
  fake->RunAll();
  EXPECT_EQ(second->tokens, fake->executor().Expected(Prompt(2, 2000), 40));
}

TEST_P(Faults, OtherStreamsDoNotPause) {
  Start(4096).Ask(kPrompt);
  Start(4096).io().read_delay = 1000s;
  const auto stream = fake->Submit(Prompt(2, 10), 100);
  const auto waiter = fake->Submit(kPrompt, 1);
  for (int step = 0; step < 101; ++step) fake->Step();
  EXPECT_TRUE(stream->outcome);
  EXPECT_EQ(fake->stats().computed_tokens, 109);
  fake->RunAll();
  EXPECT_EQ(waiter->tokens, fake->executor().Expected(kPrompt, 1));
}

TEST_P(Faults, ATierThatIsSlowerThanComputingIsBypassed) {
  Start().token_time = std::chrono::microseconds(10);
  fake->Ask(kPrompt);
  fake->io().read_delay = 200ms;
  EXPECT_EQ(CachedWithAnEmptyPool(), 1984);
  EXPECT_EQ(CachedWithAnEmptyPool(), 0);
  EXPECT_EQ(tier().bypassed_blocks, 124);
  EXPECT_EQ(tier().loads, 1);
  ExpectHitsToResume();
}

TEST_P(Faults, StuckWritesHoldNoMemoryBack) {
  Start(2048, FakeExecutor(kLayout)).io().write_delay = 1000s;
  for (int document = 0; document < 3; ++document) fake->Ask(Prompt(document, 2047), 1);
  EXPECT_EQ(fake->stats().held_bytes, 0);
  EXPECT_LE(tier().pending_blocks, 128 + 128);  // The pool, and 32 MiB.
  EXPECT_GT(tier().unwritten_blocks, 0);
}

TEST(Lookups, ACrowdWaitsForASlowRemoteTierNoLongerThanOneRequestWould) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(4096)}, {.remote = std::make_shared<FakeStorage>()});
  fake.token_time = {};
  fake.io().lookup_delay = 160ms;
  std::vector<std::shared_ptr<Reply>> replies(64);
  for (int user = 0; user < 64; ++user) replies[user] = fake.Submit(Prompt(user, 4), 1);
  fake.engine().Cancel(replies.back()->id);
  fake.RunFor(100ms);
  EXPECT_EQ(replies.back()->outcome.value().reason, FinishReason::kCancelled);
  EXPECT_EQ(fake.stats().requests_waiting, 63);
  fake.RunFor(155ms);
  for (const auto& reply : replies) EXPECT_TRUE(reply->outcome);
  EXPECT_EQ(fake.tier("remote").errors, 62);
}

}  // namespace
}  // namespace kvkeep
