// What a Store keeps and writes on a real disk that is full.
#include <fstream>

#include "lib/base/files.h"
#include "lib/host/fixture.h"
#include "lib/store/socket/message.h"

namespace kvkeep {
namespace {

class FullStore : public HostTest {
 protected:
  static constexpr int kValueBytes = 4 * kKiB;
  static constexpr int kPromptValues = 8;
  static constexpr int kChats = 4;
  static constexpr int kOneOffs = 9;  // After each chat.
  // What LRU would write between a chat's turns, and so could not keep it through.
  static constexpr int64_t kRoundBytes =
      int64_t{kChats} * (1 + kOneOffs) * kPromptValues * kValueBytes;
  static_assert(kRoundBytes > kMiB);

  FullStore() { options.tiers.disk_bytes = kMiB; }

  void Reopen() {
    store.reset();
    store = Store::Open(options).value();
  }

  // As an engine does it. Returns whether all of the prompt was there.
  bool Ask(const Keys& prompt) {
    const OutcomeList found = Has(*store, prompt);
    const Keys missing(prompt.begin() + (std::ranges::find(found, kAbsent) - found.begin()),
                       prompt.end());
    EXPECT_THAT(Put(*store, missing, kValueBytes), Each(kOk));
    EXPECT_THAT(Await(store->Renew({}, prompt)), Each(kOk));
    EXPECT_TRUE(store->Flush());
    return missing.empty();
  }

  Keys NewPrompt() { return Numbered(std::to_string(++prompts_) + "/", kPromptValues); }

  // Returns how many chats hit in the last.
  int RunRounds(int rounds) {
    int hits = 0;
    while (rounds-- > 0) {
      hits = 0;
      for (int chat = 0; chat < kChats; ++chat) {
        hits += Ask(Numbered("chat" + std::to_string(chat) + "/", kPromptValues)) ? 1 : 0;
        for (int i = 0; i < kOneOffs; ++i) Ask(NewPrompt());
      }
    }
    return hits;
  }

  // A whole run of a store, in which one chat has so many turns.
  void RunChat(int turns) {
    Reopen();
    const Keys chat = NewPrompt();
    while (turns-- > 0) Ask(chat);
    store.reset();
  }

  std::unique_ptr<Store> store;

 private:
  int prompts_ = 0;
};

TEST_F(FullStore, KeepsChatsThroughAFloodAndWritesLittleOfIt) {
  StartDaemon();
  store = Connect();
  RunRounds(10);
  const TierStats before = TierOf(*store, "disk");
  EXPECT_EQ(RunRounds(1), kChats);
  const TierStats after = TierOf(*store, "disk");
  const int64_t written_bytes = after.written_bytes - before.written_bytes;
  EXPECT_LT(written_bytes, kRoundBytes * 2 / 3);
  EXPECT_EQ(written_bytes + (after.declined_blocks - before.declined_blocks) * kValueBytes,
            kRoundBytes - int64_t{kChats} * kPromptValues * kValueBytes);
  EXPECT_EQ(after.unwritten_blocks, 0);
}

TEST_F(FullStore, WritesEverythingWhileThereIsRoom) {
  options.tiers.disk_bytes = 64 * kMiB;
  Reopen();
  EXPECT_EQ(RunRounds(5), kChats);
  const TierStats disk = TierOf(*store, "disk");
  EXPECT_EQ(disk.declined_blocks, 0);
  EXPECT_EQ(disk.written_bytes, int64_t{kChats} * (1 + 5 * kOneOffs) * kPromptValues * kValueBytes);
}

TEST_F(FullStore, WritesWhatItDeclinedFromRamOnceThatHasComeBack) {
  options.tiers.ram_bytes = 64 * kMiB;
  Reopen();
  RunRounds(10);
  std::vector<Keys> declined;
  for (int tries = 0; declined.size() < 2; ++tries) {
    ASSERT_LT(tries, 200);
    const int64_t before = TierOf(*store, "disk").declined_blocks;
    const Keys prompt = NewPrompt();
    Ask(prompt);
    if (TierOf(*store, "disk").declined_blocks == before) continue;
    declined.push_back(prompt);
    for (int turn = 0; declined.size() == 2 && turn < 8; ++turn) EXPECT_TRUE(Ask(prompt));
  }
  Reopen();
  EXPECT_THAT(Has(*store, declined[0]), Each(kAbsent));
  EXPECT_THAT(Get(*store, declined[1], kValueBytes), Each(kOk));
}

// Too little is learned in a short run to be saved, unless it adds to what was loaded.
TEST_F(FullStore, WhatIsLearnedOutlastsARestartUnlessItIsDamaged) {
  const std::filesystem::path learned = options.tiers.state_directory / "eviction-v1";
  RunChat(20);
  EXPECT_FALSE(exists(learned));
  RunChat(300);
  const std::filesystem::path file = *std::filesystem::directory_iterator(learned);
  const auto short_run_saves = [&] {
    const std::string before = ReadSmallFile(file, kMiB).value();
    RunChat(20);
    return ReadSmallFile(file, kMiB).value() != before;
  };
  EXPECT_TRUE(short_run_saves());
  std::fstream(file, std::ios::in | std::ios::out).seekp(100) << "damage";
  EXPECT_FALSE(short_run_saves());
}

TEST_F(FullStore, ARenewalIsNoReturn) {
  Reopen();
  const Keys prompt = NewPrompt();
  Ask(prompt);
  for (int i = 0; i < 300; ++i) EXPECT_THAT(Await(store->Renew({}, prompt)), Each(kOk));
  EXPECT_THAT(Await(store->Renew({.token = "forged"}, prompt)), Each(kRefused));
  EXPECT_EQ(store->stats().lookups[static_cast<size_t>(kOk)], 0);
  store.reset();
  EXPECT_FALSE(exists(options.tiers.state_directory / "eviction-v1"));
}

// It takes several batches, and more than one call over the socket.
TEST_F(FullStore, ALongPromptLosesItsEndFirst) {
  constexpr int kValues = 5000;
  OnlyRam(int64_t{kValues} * kValueBytes);
  StartDaemon();
  store = Connect();
  const Keys prompt = Numbered("long", kValues);
  Has(*store, prompt);
  Put(*store, prompt, 1);
  Put(*store, Numbered("other", 1000), 1);
  const OutcomeList found = Has(*store, prompt);
  EXPECT_EQ(std::ranges::find(found, kAbsent) - found.begin(), kValues - 1000);
}

TEST(TierStatsMessage, OneOfAnEarlierReleaseHasNoDeclinedBlocks) {
  const std::vector<TierStats> tiers = {{.name = "disk", .errors = 2, .declined_blocks = 3}};
  std::string bytes(ipc::Encoder().AddTierStats(tiers).bytes());
  EXPECT_EQ(ipc::Decoder(bytes).TakeTierStats().at(0).declined_blocks, 3);
  bytes.resize(bytes.size() - sizeof(int64_t));
  ipc::Decoder earlier(bytes);
  EXPECT_EQ(earlier.TakeTierStats().at(0).errors, 2);
  EXPECT_TRUE(earlier.whole());
}

}  // namespace
}  // namespace kvkeep
