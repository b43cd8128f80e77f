// KV events of a whole engine. The simulator checks every step of many; these are the rules that it
// does not reach, and those of a real disk.
#include <gmock/gmock.h>

#include <chrono>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <thread>

#include "lib/events/token_record.h"
#include "lib/store/keyring.h"
#include "support/fake_engine.h"
#include "support/prompts.h"
#include "support/router_index.h"
#include "support/temp_dir.h"

namespace kvkeep {
namespace {

using std::chrono::seconds;

class KvEvents : public testing::Test {
 protected:
  EngineOptions Options(int32_t pool_tokens, const Layout& layout = FakeLayout()) {
    return {.kv_cache_bytes = BytesFor(pool_tokens, layout), .kv_event_sink = &index};
  }

  RouterIndex index;
  FakeTiers tiers{.disk = std::make_shared<FakeStorage>()};
  const std::vector<Token> prompt = Prompt(1, 70);
};

TEST_F(KvEvents, ATenantThatOptsOutIsWithdrawnAndKeepsItsCache) {
  FakeEngine fake(Options(200));
  fake.Ask(prompt);
  EXPECT_EQ(index.Match(prompt), "pppp");
  index.set_tenants({"other"});
  EXPECT_EQ(fake.Ask(prompt).cached_tokens, 64);
  EXPECT_THAT(index.blocks, testing::IsEmpty());
  EXPECT_EQ(index.erasures, 1);
  index.set_tenants({""});
  fake.Ask(prompt);
  EXPECT_EQ(index.Match(prompt), "pppp");
}

TEST_F(KvEvents, ADiskFromBeforeEventsIsAnnouncedAsPromptsComeAndThenRemembered) {
  FakeEngine({.kv_cache_bytes = BytesFor(200)}, tiers).Ask(prompt);
  {
    FakeEngine fake(Options(200), tiers);
    EXPECT_EQ(index.Match(prompt), "");
    EXPECT_EQ(fake.Ask(prompt).cached_tokens, 64);
  }
  index.blocks.clear();
  const FakeEngine fake(Options(200), tiers);
  EXPECT_EQ(index.Match(prompt), "dddd");
}

TEST_F(KvEvents, ThoseThatHaveNotOptedInLeaveNoTokensOnTheDisk) {
  FakeEngine(Options(200), tiers).Ask({.prompt = prompt, .max_tokens = 1, .tenant = "other"});
  FakeEngine(Options(200), tiers).Ask({.prompt = prompt, .max_tokens = 1, .cache_salt = "salt"});
  EXPECT_EQ(tiers.disk->blocks.size(), 8);
  FakeEngine(Options(200), tiers).Ask(prompt, 1);
  EXPECT_EQ(tiers.disk->blocks.size(), 8 + 4 + 1);
}

TEST_F(KvEvents, ARecurrentModelsPrefixIsWhereItsCheckpointIs) {
  const Layout layout = RecurrentFakeLayout();
  EngineOptions options = Options(1, layout);
  options.kv_cache_bytes = 8 * layout.StateBytes();
  FakeEngine fake(options, tiers, FakeExecutor(layout));
  fake.Ask(prompt);
  EXPECT_EQ(index.Match(prompt), "pppp");
  fake.engine().ResetPrefixCache([] {});
  fake.Step();
  EXPECT_EQ(index.Match(prompt), "dddd");
  tiers.disk->RemoveIf([](const FakeStorage::Entry&) { return true; });
  fake.Step();
  EXPECT_EQ(index.Match(prompt), "");
}

TEST_F(KvEvents, NothingIsAnnouncedWhileValkeyCannotConfirmTheSecret) {
  tiers.remote = std::make_shared<FakeStorage>();
  FakeEngine fake(Options(200), tiers);
  fake.Ask(prompt);
  const auto pass = [&](seconds time) {
    fake.io().now += time;
    fake.RunFor(std::chrono::milliseconds(5));
  };
  tiers.remote->down = true;
  pass(kSecretLease + seconds(1));
  EXPECT_EQ(fake.Ask(prompt).cached_tokens, 0);
  EXPECT_EQ(index.Match(prompt), "");
  tiers.remote->down = false;
  pass(seconds(3));
  EXPECT_EQ(index.Match(prompt), "pppp");
  EXPECT_EQ(fake.Ask(prompt).cached_tokens, 64);
}

class KvEventsOfADisk : public KvEvents {
 protected:
  KvEventsOfADisk() {
    options.tiers = {.disk_directory = root.path() / "cache",
                     .disk_bytes = 8 << 20,
                     .state_directory = root.path() / "state"};
  }

  void Restart() {
    engine.reset();
    index.blocks.clear();
    engine = Engine::Create(executor, options).value();
  }

  void StepUntil(const std::function<bool()>& done) {
    while (!done()) {
      if (!engine->Step(Engine::Clock::now())) std::this_thread::yield();
    }
  }

  void Ask(const std::vector<Token>& tokens) {
    const auto reply = std::make_shared<Reply>();
    ASSERT_TRUE(engine->Submit(
        {.prompt = tokens, .max_tokens = 1, .decoder = std::make_unique<GreedyDecoder>(reply)}));
    StepUntil([&] { return reply->outcome.has_value(); });
  }

  int64_t StoredBytes() {
    engine->Step(Engine::Clock::now());
    return engine->stats().tiers.back().stored_bytes;
  }

  TempDir root;
  FakeExecutor executor;
  EngineOptions options = Options(2000);
  std::unique_ptr<Engine> engine;
};

TEST_F(KvEventsOfADisk, TokensAreEncryptedSpanRecordsAndGoWithAnErasure) {
  executor.mutable_info().max_model_len = 2000;
  const std::vector<Token> long_prompt = Prompt(2, 1500);
  Restart();
  Ask(long_prompt);
  Restart();
  EXPECT_EQ(index.Match(long_prompt), std::string(93, 'd'));
  const std::string_view plain(reinterpret_cast<const char*>(long_prompt.data()), 16);
  for (const auto& file : std::filesystem::directory_iterator(root.path() / "cache")) {
    std::stringstream content;
    content << std::ifstream(file.path()).rdbuf();
    EXPECT_EQ(content.str().find(plain), std::string::npos);
  }

  bool erased = false;
  engine->Erase("", [&](const ErasureReport&) { erased = true; });
  StepUntil([&] { return erased; });
  EXPECT_THAT(index.blocks, testing::IsEmpty());
  EXPECT_EQ(StoredBytes(), 0);
}

TEST_F(KvEventsOfADisk, TokensGoWithTheTtlThoughEventsAreNowOff) {
  Restart();
  Ask(prompt);
  Restart();
  EXPECT_GT(StoredBytes(), 4 * executor.info().layout.RowBytes());
  options.kv_event_sink = nullptr;
  options.cache_ttl = std::chrono::milliseconds(1);
  Restart();
  StepUntil([&] { return StoredBytes() == 0; });
}

TEST_F(KvEventsOfADisk, AFullDiskAnnouncesOnlyWhatItKept) {
  options.tiers.disk_bytes = 256 << 10;
  Restart();
  for (uint32_t seed = 0; seed < 30; ++seed) Ask(Prompt(seed, 70));
  Restart();
  EXPECT_THAT(index.blocks.size(), testing::AllOf(testing::Gt(8), testing::Lt(64)));
  for (uint32_t seed = 0; seed < 30; ++seed) {
    std::optional<Explanation> found;
    ASSERT_TRUE(engine->Explain({.prompt = Prompt(seed, 70)},
                                [&](const Explanation& given) { found = given; }));
    StepUntil([&] { return found.has_value(); });
    EXPECT_EQ(index.Match(Prompt(seed, 70)).size() * 16, found->cached_tokens);
  }
}

// Every release must read this page, and find it by this mark.
TEST(TokenRecord, ReadsVersion1AndPassesOverLaterOnesAndDamage) {
  const Owner owner({}, Digest{1}, {});
  std::vector<int32_t> page(1024);
  page[0] = 1;    // The version.
  page[1] = 7;    // The start of the parent's key.
  page[9] = 3;    // Its depth.
  page[10] = 16;  // Tokens.
  page[26] = 99;
  const auto open = [&](std::byte damage) {
    std::vector<std::byte> sealed(4096);
    StoredBlock block = owner.SealBlock(Digest{2}, {}, std::as_bytes(std::span(page)), sealed);
    block.name.id = Digest{2};
    sealed.back() ^= damage;
    return TokenRecord::Open(owner, block, 16);
  };
  const std::vector<TokenRun> runs = open(std::byte{0});
  ASSERT_EQ(runs.size(), 1);
  EXPECT_EQ(runs[0].parent_key, Digest{7});
  EXPECT_EQ(runs[0].parent_depth, 3);
  EXPECT_EQ(runs[0].tokens.back(), 99);
  EXPECT_EQ(TokenRecord::MarkOf(owner, Digest{3}), 7298755718853338575U);
  EXPECT_THAT(open(std::byte{1}), testing::IsEmpty());
  page[0] = 2;
  EXPECT_THAT(open(std::byte{0}), testing::IsEmpty());
}

}  // namespace
}  // namespace kvkeep
