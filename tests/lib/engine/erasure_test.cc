// Erasure is for good, in every tier and on every replica, and touches no other tenant.
#include <gmock/gmock.h>

#include <chrono>
#include <filesystem>
#include <optional>
#include <set>
#include <thread>

#include "support/every_tier.h"
#include "support/prompts.h"
#include "support/temp_dir.h"

namespace kvkeep {
namespace {

using std::chrono_literals::operator""s;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

const EngineOptions kOptions{.kv_cache_bytes = BytesFor(512)};

int32_t Cached(FakeEngine& fake, const char* tenant, uint32_t document = 1) {
  return fake.Ask({.prompt = Prompt(document, 500), .max_tokens = 1, .tenant = tenant})
      .cached_tokens;
}

ErasureReport EraseAll(FakeEngine& fake) {
  std::optional<ErasureReport> report;
  fake.engine().EraseAll([&](const ErasureReport& done) { report = done; });
  while (!report) fake.Step();
  return *report;
}

// Lets time pass in a few long steps.
void Skip(FakeEngine& fake, Instant::duration time) {
  fake.io().now += time;
  for (int step = 0; step < 4; ++step) fake.Step();
}

using Erasure = TierTest;
INSTANTIATE_TEST_SUITE_P(Each, Erasure, kEveryTier);

TEST_P(Erasure, ReachesTheTierAndSparesOtherTenants) {
  Start(kOptions);
  Cached(*fake, "a", 1);
  Cached(*fake, "b", 1);
  Cached(*fake, "a", 2);
  const ErasureReport report = fake->Erase("a");
  EXPECT_THAT(report.erased_tiers, ElementsAre("pool", GetParam()));
  EXPECT_THAT(report.pending_tiers, IsEmpty());
  EXPECT_EQ(
      fake->stats().cached_bytes + tier().stored_bytes + BytesFor(16) * storage->blocks.size(),
      BytesFor(496));
  EXPECT_EQ(Cached(*fake, "a", 2), 0);
  EXPECT_EQ(Cached(*fake, "a", 1), 0);
  EXPECT_EQ(Cached(*fake, "b", 1), 496);
  EXPECT_EQ(Cached(*fake, "a", 2), 496);
}

TEST_P(Erasure, UnfinishedRequestsGoOnAndLeaveNothing) {
  Start({.kv_cache_bytes = BytesFor(2048), .max_num_seqs = 1, .max_num_batched_tokens = 64});
  const auto running = fake->Submit(Prompt(1, 500), 100);
  const auto queued = fake->Submit(Prompt(1, 600), 100);
  fake->Step();
  fake->Step();
  fake->Erase("");
  ASSERT_TRUE(running->tokens.empty());
  fake->RunAll();
  EXPECT_EQ(running->tokens, fake->executor().Expected(Prompt(1, 500), 100));
  EXPECT_EQ(queued->tokens, fake->executor().Expected(Prompt(1, 600), 100));
  EXPECT_EQ(fake->stats().cached_bytes + tier().stored_bytes, 0);
  EXPECT_TRUE(storage->blocks.empty());
}

TEST_P(Erasure, CoversARequestThatWasSentBeforeItAndSubmittedAfter) {
  const Instant sent_at = Start(kOptions).io().now;
  fake->Erase("a");
  fake->Ask({.prompt = Prompt(1, 500), .max_tokens = 1, .received_at = sent_at, .tenant = "a"});
  EXPECT_EQ(Cached(*fake, "a"), 0);
  EXPECT_EQ(Cached(*fake, "a"), 496);
}

using StoreErasure = TierTest;
INSTANTIATE_TEST_SUITE_P(Each, StoreErasure, kEveryStore);

TEST_P(StoreErasure, CatchesBlocksThatWaitToBeWritten) {
  Start(kOptions).io().write_delay = 1s;
  Cached(*fake, "a");
  ASSERT_GT(tier().pending_blocks, 0);
  EXPECT_THAT(fake->Erase("a").pending_tiers, IsEmpty());
  fake->RunFor(3s);
  EXPECT_TRUE(storage->blocks.empty());
}

TEST_P(StoreErasure, ReachesBlocksOfAnEarlierRun) {
  Cached(Start(kOptions), "a");
  const auto copied_blocks = storage->blocks;
  EXPECT_THAT(Start(kOptions).Erase("a").pending_tiers, IsEmpty());
  EXPECT_TRUE(storage->blocks.empty());
  storage->blocks = copied_blocks;
  EXPECT_EQ(Cached(Start(kOptions), "a"), 0);
}

TEST_P(StoreErasure, IsPendingWhileTheStoreIsAwayOrStuck) {
  for (const bool stuck : {false, true}) {
    Cached(Start(kOptions), "a");
    storage->down = !stuck;
    fake->io().write_delay = stuck ? 1000s : 0s;
    EXPECT_THAT(fake->Erase("a").pending_tiers, ElementsAre(GetParam()));
    EXPECT_FALSE(storage->blocks.empty());
    storage->down = false;
    fake->io().write_delay = {};
    fake->RunFor(3s);
    EXPECT_TRUE(storage->blocks.empty());
  }
}

TEST_P(StoreErasure, IsPendingUntilTheStoreHasMadeItDurable) {
  Cached(Start(kOptions), "a");
  storage->still_persisting = true;
  EXPECT_THAT(fake->Erase("a").pending_tiers, ElementsAre(GetParam()));
  EXPECT_TRUE(storage->blocks.empty());
  EXPECT_GT(tier().pending_erasures, 0);
  storage->still_persisting = false;
  Skip(*fake, 3s);
  EXPECT_EQ(tier().pending_erasures, 0);
  EXPECT_THAT(fake->notices(), HasSubstr("has finished its pending erasures"));
}

TEST_P(StoreErasure, DeletesTheBlocksThoughTheSwapOfItsSecretGoesUnanswered) {
  Cached(Start(kOptions), "a");
  Start(kOptions);
  storage->swaps_go_unanswered = true;
  EXPECT_THAT(fake->Erase("a").pending_tiers, ElementsAre(GetParam()));
  Skip(*fake, 3s);
  EXPECT_TRUE(storage->blocks.empty());
}

TEST_P(StoreErasure, GetsALastTryAtTheEnd) {
  Cached(Start(kOptions), "a");
  storage->down = true;
  fake->Erase("a");
  storage->down = false;
  EXPECT_EQ(Cached(Start(kOptions), "a"), 0);
  EXPECT_EQ(Cached(Start(kOptions), "a"), 496);
}

TEST_P(StoreErasure, OfAllReachesTenantsThatOnlyTheStoreKnows) {
  Cached(Start(kOptions), "left");
  EXPECT_EQ(Cached(Start(kOptions), "left"), 496);
  storage->secrets[Digest{1}] = "under another cache key";
  EXPECT_THAT(EraseAll(Start(kOptions)).pending_tiers, IsEmpty());
  EXPECT_TRUE(storage->blocks.empty());
  EXPECT_EQ(storage->secrets[Digest{1}], "under another cache key");
  EXPECT_EQ(Cached(Start(kOptions), "left"), 0);
}

TEST_P(Erasure, OfAllCoversAnEarlierRequestOfATenantThatIsNotKnownYet) {
  const Instant sent_at = Start(kOptions).io().now;
  EraseAll(*fake);
  fake->Ask({.prompt = Prompt(1, 500), .max_tokens = 1, .received_at = sent_at, .tenant = "a"});
  EXPECT_EQ(Cached(*fake, "a"), 0);
  EXPECT_EQ(Cached(*fake, "a"), 496);
}

TEST(Ledger, KeepsAnErasureOfAllThatCouldNotListTheTenants) {
  const TempDir ledger;
  const FakeTiers tiers{.remote = std::make_shared<FakeStorage>(),
                        .ledger_directory = ledger.path()};
  std::optional<FakeEngine> fake;
  Cached(fake.emplace(kOptions, tiers), "a");
  Cached(*fake, "b");
  tiers.remote->down = true;
  EXPECT_THAT(EraseAll(fake.emplace(kOptions, tiers)).pending_tiers, ElementsAre("remote"));
  fake.emplace(kOptions, tiers).io().write_delay = 1000s;
  tiers.remote->down = false;
  EXPECT_EQ(Cached(*fake, "a"), 0);  // Before the list is made.
  fake->io().write_delay = {};
  Skip(*fake, 3s);
  EXPECT_EQ(tiers.remote->blocks.size(), 31);

  // It is over, and so spares a tenant that comes later.
  Cached(*fake, "c");
  EXPECT_EQ(Cached(fake.emplace(kOptions, tiers), "b"), 0);
  EXPECT_EQ(Cached(*fake, "c"), 496);
}

TEST(Ledger, TellsAServerThatIsRunningOfAnothersErasure) {
  const TempDir ledger;
  const FakeTiers tiers{.disk = std::make_shared<FakeStorage>(), .ledger_directory = ledger.path()};
  FakeEngine running(kOptions, tiers);
  Cached(running, "a");
  Cached(running, "b");
  FakeEngine(kOptions, {.ledger_directory = ledger.path()}).Erase("a");
  Skip(running, 3s);
  EXPECT_EQ(tiers.disk->blocks.size(), 31);
  EXPECT_EQ(Cached(running, "a"), 0);
  EXPECT_EQ(Cached(running, "b"), 496);
}

TEST(Ledger, TakesTheLaterOfTwoRecordsOfATenantAndKeepsOnlyThat) {
  namespace fs = std::filesystem;
  const TempDir earlier;
  const TempDir later;
  const auto disk = std::make_shared<FakeStorage>();
  std::optional<FakeEngine> fake;
  fake.emplace(kOptions, FakeTiers{.disk = disk, .ledger_directory = earlier.path()}).Erase("a");
  Cached(*fake, "a");
  fs::remove_all(earlier.path() / "garbage-v1");
  const fs::path name = fs::directory_iterator(earlier.path())->path().filename();
  fs::copy(earlier.path(), later.path());
  fake.emplace(kOptions, FakeTiers{.ledger_directory = later.path()}).Erase("a");
  const fs::path beside = earlier.path() / (name.string() + "-0123456789abcdef");
  fs::copy(later.path() / name, beside);

  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): the disk changes, through `disk`.
  const FakeStorage backup = *disk;
  for (int run = 0; run < 2; ++run) {
    fake.reset();
    *disk = backup;
    fake.emplace(kOptions, FakeTiers{.disk = disk, .ledger_directory = earlier.path()});
    EXPECT_EQ(Cached(*fake, "a"), 0);
    EXPECT_FALSE(fs::exists(beside));
  }
}

TEST(Ledger, KeepsAnErasureOverARestartAndARestoredBackup) {
  const TempDir ledger;
  const auto remote = std::make_shared<FakeStorage>();
  const FakeTiers tiers{.remote = remote, .ledger_directory = ledger.path()};
  FakeStorage backup;
  {
    FakeEngine fake(kOptions, tiers);
    Cached(fake, "a");
    Cached(fake, "b");
    backup = *remote;
    remote->down = true;
    fake.Erase("a");
  }
  for (int restore = 0; restore < 2; ++restore) {
    *remote = backup;
    FakeEngine fake(kOptions, tiers);
    fake.RunFor(1s);
    EXPECT_EQ(remote->blocks.size(), 31);
    EXPECT_EQ(Cached(fake, "a"), 0);
    EXPECT_EQ(Cached(fake, "b"), 496);
  }
}

TEST(Ledger, KeepsADeletionThatWasNotFinished) {
  const TempDir ledger;
  const FakeTiers tiers{.remote = std::make_shared<FakeStorage>(),
                        .ledger_directory = ledger.path()};
  {
    FakeEngine fake(kOptions, tiers);
    Cached(fake, "a");
    tiers.remote->erasure_fails = true;
    EXPECT_THAT(fake.Erase("a").pending_tiers, ElementsAre("remote"));
  }
  EXPECT_FALSE(tiers.remote->blocks.empty());
  tiers.remote->erasure_fails = false;
  FakeEngine(kOptions, tiers).RunFor(1s);
  EXPECT_TRUE(tiers.remote->blocks.empty());
}

TEST(Ledger, CarriesAnErasureFromARunWithNoTier) {
  const TempDir ledger;
  const FakeTiers tiers{.disk = std::make_shared<FakeStorage>(), .ledger_directory = ledger.path()};
  std::optional<FakeEngine> fake;
  Cached(fake.emplace(kOptions, tiers), "a");
  Cached(*fake, "b");
  fake.emplace(kOptions, FakeTiers{.ledger_directory = ledger.path()}).Erase("a");
  EXPECT_EQ(Cached(fake.emplace(kOptions, tiers), "a"), 0);
  EXPECT_EQ(Cached(*fake, "b"), 496);
}

TEST(StoppedReplica, HearsOfAnErasureThoughTheTenantNeverCallsAgain) {
  const FakeTiers tiers{std::make_shared<FakeStorage>(), std::make_shared<FakeStorage>()};
  std::optional<FakeEngine> fake;
  Cached(fake.emplace(kOptions, tiers), "a");
  fake.emplace(kOptions, FakeTiers{.remote = tiers.remote}).Erase("a");
  EXPECT_FALSE(tiers.disk->blocks.empty());
  fake.emplace(kOptions, tiers).RunFor(1s);
  EXPECT_TRUE(tiers.disk->blocks.empty());
}

class TwoReplicas : public testing::Test {
 protected:
  std::shared_ptr<FakeStorage> remote = std::make_shared<FakeStorage>();
  std::shared_ptr<FakeStorage> disk = std::make_shared<FakeStorage>();
  FakeEngine first{kOptions, {.remote = remote}};
  FakeEngine second{kOptions, {.disk = disk, .remote = remote}};
};

TEST_F(TwoReplicas, TheVeryNextRequestOnTheOtherMisses) {
  Cached(first, "a");
  EXPECT_EQ(Cached(second, "a"), 496);
  first.Erase("a");
  EXPECT_EQ(Cached(second, "a"), 0);
  EXPECT_EQ(Cached(first, "a"), 496);
}

TEST_F(TwoReplicas, AnIdleOneDeletesItsOwnCopies) {
  Cached(second, "a");
  first.Erase("a");
  EXPECT_FALSE(disk->blocks.empty());
  second.RunFor(3s);
  EXPECT_TRUE(disk->blocks.empty());
  EXPECT_EQ(second.stats().cached_bytes, 0);
}

TEST_F(TwoReplicas, ARecheckOfTheEpochHearsOfAnErasureAtOnce) {
  Cached(second, "a");
  const uint64_t epoch = second.engine().ErasureEpoch("a");
  EXPECT_EQ(second.engine().RecheckErasureEpoch("a"), epoch);
  first.Erase("a");
  EXPECT_NE(second.engine().RecheckErasureEpoch("a"), epoch);
}

TEST_F(TwoReplicas, OneThatIsCutOffReusesNothingForLongerThanALease) {
  Cached(second, "a", 1);
  Cached(second, "a", 2);  // The first is now on disk, and this in the pool.
  const uint64_t epoch = second.engine().ErasureEpoch("a");
  first.Erase("a");
  remote->down = true;
  Skip(second, 25s);
  EXPECT_EQ(Cached(second, "a", 2), 496);
  EXPECT_EQ(second.engine().ErasureEpoch("a"), epoch);

  std::set<uint64_t> epochs = {epoch};
  for (const auto time : {6s, 30s}) {
    Skip(second, time);
    EXPECT_TRUE(epochs.insert(second.engine().ErasureEpoch("a")).second);
    EXPECT_EQ(Cached(second, "a", 2), 0);
    EXPECT_EQ(Cached(second, "a", 1), 0);
    EXPECT_EQ(Cached(second, "a", 1), 496);
  }
  EXPECT_EQ(disk->blocks.size(), 2 * 31);
  EXPECT_THAT(second.notices(), HasSubstr("longer than 30 seconds"));
}

TEST_F(TwoReplicas, OneThatWasCutOffHasItsBlocksBackIfNothingWasErased) {
  Cached(second, "a");
  remote->down = true;
  Skip(second, 31s);
  EXPECT_EQ(Cached(second, "a"), 0);
  remote->down = false;
  Skip(second, 3s);
  EXPECT_EQ(Cached(second, "a"), 496);
  Skip(second, 100s);
  EXPECT_EQ(Cached(second, "a"), 496);
}

TEST(StoppedReplica, DoesNotTrustItsDiskUntilTheRemoteTierAnswers) {
  const FakeTiers tiers{std::make_shared<FakeStorage>(), std::make_shared<FakeStorage>()};
  std::optional<FakeEngine> fake;
  Cached(fake.emplace(kOptions, tiers), "a");
  tiers.remote->down = true;
  EXPECT_EQ(Cached(fake.emplace(kOptions, tiers), "a"), 0);
  tiers.remote->down = false;
  Skip(*fake, 3s);
  EXPECT_EQ(Cached(*fake, "a"), 496);
}

TEST_F(TwoReplicas, AWipedStoreDoesNotBringAnOldSecretBack) {
  Cached(second, "a");
  first.Erase("a");
  *remote = {};
  second.RunFor(3s);  // Puts its old secret into the empty store.
  first.RunFor(3s);
  EXPECT_EQ(Cached(second, "a"), 0);
}

TEST_F(TwoReplicas, ANewOneDoesNotDisplaceAnOlderSecretInAnEmptyStore) {
  Cached(second, "a", 1);
  Cached(second, "a", 2);
  *remote = {};
  std::this_thread::sleep_for(
      std::chrono::milliseconds(2));  // Secrets are dated by the real clock.
  Cached(first, "a", 3);
  EXPECT_EQ(Cached(second, "a", 1), 496);
}

TEST_F(TwoReplicas, ErasuresThatCrossAreBothHonoured) {
  Cached(first, "a");
  Cached(second, "a");
  remote->down = true;
  first.Erase("a");
  Cached(first, "a", 2);  // Before the second erasure, so that must reach it.
  second.Erase("a");
  remote->down = false;
  for (FakeEngine* replica : {&first, &second, &first}) replica->RunFor(3s);
  EXPECT_EQ(Cached(first, "a", 2), 0);
  EXPECT_EQ(Cached(second, "a", 2), 496);
}

}  // namespace
}  // namespace kvkeep
