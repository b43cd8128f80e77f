// The whole engine on a real folder, with real threads.
#include <gmock/gmock.h>

#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <thread>

#include "kvkeep/engine.h"
#include "lib/base/files.h"
#include "support/fake_engine.h"
#include "support/prompts.h"
#include "support/temp_dir.h"

namespace kvkeep {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

class DiskTier : public testing::Test {
 protected:
  // One run of an engine. Returns the cached tokens of one request.
  int32_t Run(const std::vector<Token>& prompt, const std::string& tenant = "") {
    const auto reply = std::make_shared<Reply>();
    const std::unique_ptr<Engine> engine = Engine::Create(executor, options).value();
    EXPECT_TRUE(engine->Submit({.prompt = prompt,
                                .max_tokens = 4,
                                .tenant = tenant,
                                .decoder = std::make_unique<GreedyDecoder>(reply)}));
    while (!reply->outcome) {
      if (!engine->Step(Engine::Clock::now())) std::this_thread::yield();
    }
    EXPECT_EQ(reply->tokens, executor.Expected(prompt, 4));
    return reply->outcome->cached_tokens;
  }

  std::string Refusal() {
    const auto engine = Engine::Create(executor, options);
    return engine ? "accepted" : engine.error().message;
  }

  TempDir root;
  std::string notices;
  FakeExecutor executor{FakeLayout({{}, {AttentionSpan::Kind::kSliding, 24}})};
  EngineOptions options{.kv_cache_bytes = 1 << 20,
                        .tiers = {.disk_directory = root.path() / "cache",
                                  .disk_bytes = 8 << 20,
                                  .state_directory = root.path() / "state",
                                  .timeout = std::chrono::minutes(1)},
                        .on_notice = [this](std::string_view notice) { notices += notice; }};
};

TEST_F(DiskTier, MakesAPrivateKeyOnceAndIsUselessWithoutIt) {
  EXPECT_EQ(Run(Prompt(1, 100)), 0);
  const fs::path key_file = root.path() / "state/cache.key";
  EXPECT_EQ(fs::status(key_file).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_EQ(Run(Prompt(1, 100)), 96);

  options.tiers.state_directory = root.path() / "elsewhere";
  EXPECT_EQ(Run(Prompt(1, 100)), 0);
  options.tiers.key_file = key_file;
  EXPECT_EQ(Run(Prompt(1, 100)), 96);
}

TEST_F(DiskTier, AKeyFileMeansTheSameHoweverItWasSaved) {
  const std::string key = "0123456789abcdef0123456789abcdef";
  options.tiers.key_file = root.path() / "key";
  const auto cached_with = [&](const std::string& content) {
    std::ofstream(options.tiers.key_file) << content;
    return Run(Prompt(1, 100));
  };
  EXPECT_EQ(cached_with(key), 0);
  EXPECT_EQ(cached_with(key + "\n"), 96);
  EXPECT_EQ(cached_with("\xEF\xBB\xBF\r\n " + key + "\r\n\r\n"), 96);
  EXPECT_EQ(cached_with("0123456789ABCDEF0123456789ABCDEF"), 96);
  EXPECT_EQ(notices, "");
  EXPECT_EQ(cached_with(key + "0"), 0);
  EXPECT_THAT(notices, HasSubstr("another cache key"));
}

TEST_F(DiskTier, RefusesSettingsThatWouldNotProtectTheCache) {
  options.tiers.key_file = root.path() / "key";
  EXPECT_THAT(Refusal(), HasSubstr("No such file"));
  std::ofstream(options.tiers.key_file) << "secret\n";
  EXPECT_THAT(Refusal(), HasSubstr("shorter than 32 bytes"));
  options.tiers.key_file = root.path() / "cache/../cache/key";
  EXPECT_THAT(Refusal(), HasSubstr("must not be inside the cache folder"));
  options.tiers.key_file.clear();
  EXPECT_EQ(Refusal(), "accepted");
  options.tiers.remote_url = "redis://127.0.0.1:1";
  EXPECT_THAT(Refusal(), HasSubstr("needs a key file"));
}

TEST_F(DiskTier, StoresNoKvInTheClear) {
  executor = FakeExecutor(FakeLayout({{}}, 16, 256));
  Run(Prompt(1, 1000));
  size_t total_bytes = 0;
  for (const auto& file : fs::recursive_directory_iterator(options.tiers.disk_directory)) {
    if (!file.is_regular_file()) continue;
    const std::string bytes = ReadSmallFile(file, 8 << 20).value();
    total_bytes += bytes.size();
    // The fake's KV repeats each word 32 times.
    for (size_t at = 0; at + 256 <= bytes.size(); at += 256) {
      const std::string_view words = std::string_view(bytes).substr(at, 256);
      ASSERT_TRUE(words.substr(8) != words.substr(0, 248) ||
                  words.substr(1) == words.substr(0, 255));
    }
  }
  EXPECT_GE(total_bytes, 62 * 4096);
}

TEST_F(DiskTier, ALoweredQuotaHoldsForATenantThatWritesNothingMore) {
  Run(Prompt(1, 1000), "a");
  Run(Prompt(1, 100), "b");
  options.cache_quota_bytes["a"] = 160 << 10;
  EXPECT_EQ(Run(Prompt(1, 100), "b"), 96);
  options.cache_quota_bytes.clear();
  const auto engine = Engine::Create(executor, options).value();
  EXPECT_EQ(engine->stats().tiers.at(0).stored_bytes,
            (160 << 10) + 6 * executor.info().layout.RowBytes());
}

// The record is of an erasure of the tenant whose blocks the samples below hold.
TEST_F(DiskTier, HonoursAStoredRecordOfAnErasure) {
  const fs::path samples = KVKEEP_DISK_SAMPLES;
  options.tiers.key_file = samples / "sample.key";
  fs::copy(samples / "v1", options.tiers.disk_directory, fs::copy_options::recursive);
  EXPECT_EQ(Run(Prompt(1, 33), "sample"), 32);
  fs::create_directories(options.tiers.state_directory / "erasures");
  fs::copy(samples / "v1-erasure/record", options.tiers.state_directory / "erasures");
  EXPECT_EQ(Run(Prompt(1, 33), "sample"), 0);
}

// Every release must open every sample. To add one for a new format, name its folder in
// KVKEEP_WRITE_DISK_SAMPLE.
TEST_F(DiskTier, OpensTheStoredSampleOfEachFormat) {
  const fs::path samples = KVKEEP_DISK_SAMPLES;
  options.tiers.key_file = samples / "sample.key";
  if (const char* name = std::getenv("KVKEEP_WRITE_DISK_SAMPLE")) {
    Run(Prompt(1, 33), "sample");
    fs::copy(options.tiers.disk_directory, samples / name, fs::copy_options::recursive);
  }
  int32_t opened = 0;
  for (const auto& sample : fs::directory_iterator(samples)) {
    if (!sample.is_directory() || sample.path().native().ends_with("-erasure")) continue;
    fs::remove_all(options.tiers.disk_directory);
    fs::copy(sample, options.tiers.disk_directory, fs::copy_options::recursive);
    EXPECT_EQ(Run(Prompt(1, 33), "sample"), 32) << sample;
    EXPECT_EQ(Run(Prompt(1, 33), "other"), 0) << sample;
    ++opened;
  }
  EXPECT_GT(opened, 0);
}

}  // namespace
}  // namespace kvkeep
