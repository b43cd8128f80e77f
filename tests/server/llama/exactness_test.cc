// A hit never changes the answer: through the real engine, every way of reaching a position gives
// the same bytes of logits.
#include <gtest/gtest.h>

#include <cstring>
#include <deque>
#include <optional>
#include <random>
#include <thread>

#include "kvkeep/engine.h"
#include "server/llama/test_models.h"
#include "server/matmul/rows.h"
#include "support/greedy_decoder.h"
#include "support/temp_dir.h"

namespace kvkeep {
namespace {

constexpr int32_t kOutputTokens = 20;
constexpr int32_t kRealOutputTokens = 3;  // A step of the real model is slow.
// On every path and model, decoding fills this prompt's last block and goes on into a new one. A
// reply's last token is never computed.
constexpr int32_t kBoundaryPromptTokens = 3 * kDefaultBlockTokens - 1;
static_assert(kBoundaryPromptTokens + kRealOutputTokens - 1 > 3 * kDefaultBlockTokens);
constexpr int64_t kRoomyBytes = int64_t{64} << 20;

struct Recording {
  size_t prompt = 0;
  int32_t tokens = 0;
  std::vector<Token> script;  // What it chooses, if not the likeliest tokens.
  std::vector<float> logits;  // [position][token]
  std::optional<Outcome> outcome;
};

class Recorder final : public Decoder {
 public:
  explicit Recorder(Recording& reply) : reply_(reply) {}

  Choice Next(std::span<const float> logits) override {
    reply_.logits.insert(reply_.logits.end(), logits.data(), logits.data() + logits.size());
    if (reply_.script.empty())
      return {.token = static_cast<Token>(kernels::IndexOfLargest(logits))};
    return {.token = reply_.script.at(reply_.logits.size() / logits.size() - 1)};
  }
  void Finish(const Outcome& outcome) override { reply_.outcome = outcome; }

 private:
  Recording& reply_;
};

class ExactnessTest : public ModelTest {
 protected:
  // Drafts are off unless a path asks for them, since the paths count their steps.
  void Start(Executor& executor, EngineOptions options, int32_t draft_tokens = 0) {
    options.num_speculative_tokens = draft_tokens;
    engine = Must(Engine::Create(executor, options));
  }

  void Submit(size_t index, int32_t tokens, int32_t priority = 0) {
    Recording& reply = replies.emplace_back(Recording{.prompt = index, .tokens = tokens});
    Must(engine->Submit({.prompt = prompts[index],
                         .max_tokens = tokens,
                         .priority = priority,
                         .decoder = std::make_unique<Recorder>(reply)}));
  }

  // Finishes what was submitted, and compares each reply with the cold one. A prompt's first reply
  // is the cold one, and no later one is longer.
  std::vector<Outcome> Finish() {
    while (!std::ranges::all_of(replies,
                                [](const Recording& one) { return one.outcome.has_value(); })) {
      if (!engine->Step(Engine::Clock::now())) std::this_thread::yield();  // To a tier.
    }
    std::vector<Outcome> outcomes;
    for (const Recording& reply : std::exchange(replies, {})) {
      std::vector<float>& expected = cold[reply.prompt];
      if (expected.empty()) expected = reply.logits;
      EXPECT_EQ(reply.logits.size(),
                static_cast<size_t>(reply.tokens) * model->vocabulary().size());
      EXPECT_TRUE(reply.logits.size() <= expected.size() &&
                  std::memcmp(reply.logits.data(), expected.data(),
                              reply.logits.size() * sizeof(float)) == 0)
          << "prompt " << reply.prompt;
      outcomes.push_back(reply.outcome.value());
    }
    return outcomes;
  }

  // The prompts with these indices, together.
  std::vector<Outcome> Serve(const std::vector<size_t>& indices, int32_t tokens) {
    for (const size_t index : indices) Submit(index, tokens);
    return Finish();
  }

  void ServeCold(Executor& executor) {
    Start(executor, {.kv_cache_bytes = kRoomyBytes, .enable_prefix_caching = false});
    for (size_t index = 0; index < prompts.size(); ++index) {
      EXPECT_EQ(Serve({index}, index == 2 ? kOutputTokens : output_tokens)[0].cached_tokens, 0);
    }
    EXPECT_EQ(engine->stats().steps,
              2 * output_tokens + kOutputTokens);  // Each prompt took one step.
    EXPECT_NE(cold[0], cold[1]);
  }

  void ServeWarm(Executor& executor) {
    SCOPED_TRACE("warm");
    Start(executor, {.kv_cache_bytes = kRoomyBytes});
    EXPECT_EQ(Serve({0}, output_tokens)[0].cached_tokens, 0);
    EXPECT_EQ(Serve({0}, output_tokens)[0].cached_tokens, 48);
    EXPECT_EQ(Serve({1}, output_tokens)[0].cached_tokens, 32);
  }

  void ServeBatched(Executor& executor) {
    SCOPED_TRACE("batched");
    Start(executor, {.kv_cache_bytes = kRoomyBytes, .enable_prefix_caching = false});
    Serve({2, 0, 1}, output_tokens);
    EXPECT_EQ(engine->stats().steps, output_tokens);
  }

  void ServeInRandomChunks(Executor& executor) {
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
    for (int round = 0; round < 2; ++round) {
      const auto step_tokens = static_cast<int32_t>(3 + random() % 24);
      SCOPED_TRACE("steps of " + std::to_string(step_tokens));
      Start(executor, {.kv_cache_bytes = kRoomyBytes,
                       .max_num_seqs = 3,
                       .max_num_batched_tokens = step_tokens,
                       .enable_prefix_caching = false});
      Serve({1, 2, 0}, output_tokens);
      EXPECT_GE(engine->stats().steps, output_tokens + 2);
      EXPECT_LT(engine->stats().steps, 3 * output_tokens + 50);
    }
  }

  void ServePreempted(Executor& executor) {
    SCOPED_TRACE("preempted");
    // Each request grows from one block to three, and there is room for four.
    Start(executor, {.kv_cache_bytes = 4 * executor.info().layout.PeakBytes(1, 1),
                     .enable_prefix_caching = false});
    const std::vector<Outcome> outcomes = Serve({2, 2}, kOutputTokens);
    EXPECT_GT(outcomes[0].preemptions + outcomes[1].preemptions, 0);
    EXPECT_GT(engine->stats().computed_tokens, 2 * (prompts[2].size() + kOutputTokens));
  }

  // The reply copies its prompt but for one token, so that drafts are accepted and rejected.
  void ServeDrafted(Executor& executor) {
    SCOPED_TRACE("drafted");
    const std::vector<Token> prompt = SomeTokens(11, 3);
    std::vector<Token> script = prompt;
    script[5] += 1;
    prompts.push_back(prompt);
    cold.emplace_back();
    for (const int32_t draft_tokens : {0, 15}) {
      Start(executor, {.kv_cache_bytes = kRoomyBytes}, draft_tokens);
      Submit(prompts.size() - 1, std::ssize(script));
      replies.back().script = script;
      Finish();
    }
    const DraftStats drafts = engine->stats().drafts;
    EXPECT_GT(drafts.accepted_tokens[0], 0);
    EXPECT_NE(drafts.accepted_tokens, drafts.drafted_tokens);
  }

  ExecutorOptions WithEveryKvType() const {
    const size_t layers = Must(model->CreateExecutor(kRoomyOptions))->info().layout.layers().size();
    ExecutorOptions options{.kv_cache_bytes = kRoomyBytes};
    for (size_t layer = 0; layer < layers; ++layer) {
      options.kv_formats.push_back(
          {static_cast<KvType>(3 - layer % 4), static_cast<KvType>((layer + 1) % 4)});
    }
    return options;
  }

  static std::vector<std::vector<Token>> Prompts() {
    std::vector<std::vector<Token>> prompts = {
        SomeTokens(53, 1), SomeTokens(kBoundaryPromptTokens, 1), SomeTokens(14, 2)};
    prompts[1][40] += 1;  // It shares two blocks with the first.
    return prompts;
  }

  const int32_t output_tokens = IsReal(GetParam()) ? kRealOutputTokens : kOutputTokens;
  std::vector<std::vector<Token>> prompts = Prompts();
  std::vector<std::vector<float>> cold{prompts.size()};
  std::deque<Recording> replies;
  std::unique_ptr<Engine> engine;
};

TEST_P(ExactnessTest, EveryPathGivesTheColdLogits) {
  const auto one_thread = Must(model->CreateExecutor({.kv_cache_bytes = kRoomyBytes}));
  const auto two_threads =
      Must(model->CreateExecutor({.threads = 2, .kv_cache_bytes = kRoomyBytes}));
  ServeCold(*one_thread);
  ServeWarm(*two_threads);
  ServeBatched(*two_threads);
  ServeInRandomChunks(*two_threads);
  ServePreempted(*two_threads);
  ServeDrafted(*two_threads);
  engine.reset();
}

TEST_P(ExactnessTest, SoItDoesWithEveryKvTypeAmongTheLayers) {
  if (GetParam() == "F16") return;  // Slow, and no different here from Q8_0.
  ExecutorOptions options = WithEveryKvType();
  const auto one_thread = Must(model->CreateExecutor(options));
  options.threads = 2;
  const auto two_threads = Must(model->CreateExecutor(options));
  ServeCold(*one_thread);
  ServeWarm(*two_threads);
  ServeInRandomChunks(*two_threads);
  ServeDrafted(*two_threads);
  engine.reset();
}

INSTANTIATE_TEST_SUITE_P(Models, ExactnessTest, testing::ValuesIn(AllModels()), ModelTest::Name);

// A hit ends only at a checkpoint, and a pure recurrent model never outgrows its memory.
class HybridExactnessTest : public ExactnessTest {
 protected:
  void ServeFromCheckpoints(Executor& executor) {
    SCOPED_TRACE("warm");
    Start(executor, {.kv_cache_bytes = kRoomyBytes});
    EXPECT_EQ(Serve({0}, output_tokens)[0].cached_tokens, 0);
    Serve({1}, output_tokens);
    // They read their checkpoints in one step, and two of them read the same.
    const std::vector<Outcome> again = Serve({0, 1, 0}, output_tokens);
    EXPECT_EQ(again[0].cached_tokens, 48);
    EXPECT_EQ(again[1].cached_tokens, 32);
    EXPECT_EQ(again[2].cached_tokens, 48);

    // This one goes on from a state that decoding made.
    constexpr int32_t kRepeated = 15;
    std::vector<Token> next_turn = prompts[0];
    std::span<const float> logits = cold[0];
    for (int32_t token = 0; token < kRepeated; ++token) {
      const size_t row = model->vocabulary().size();
      next_turn.push_back(static_cast<Token>(kernels::IndexOfLargest(logits.first(row))));
      logits = logits.subspan(row);
    }
    prompts.push_back(next_turn);
    cold.emplace_back(logits.begin(), logits.end());
    EXPECT_EQ(Serve({prompts.size() - 1}, output_tokens - kRepeated)[0].cached_tokens, 64);
  }

  // There is room for one request. With a tier the other's state comes back, and else it is lost.
  void ServeInterrupted(Executor& executor, int64_t ram_bytes) {
    SCOPED_TRACE(ram_bytes > 0 ? "swapped" : "preempted");
    Start(executor, {.kv_cache_bytes = executor.info().layout.PeakBytes(80, 80),
                     .tiers = {.ram_bytes = ram_bytes, .timeout = kPatience}});
    Submit(0, output_tokens, /*priority=*/1);
    for (int step = 0; step < 7; ++step) engine->Step(Engine::Clock::now());
    Submit(1, output_tokens);
    EXPECT_GT(Finish()[0].preemptions, 0);
    EXPECT_EQ(engine->stats().recomputed_tokens < kDefaultBlockTokens, ram_bytes > 0);
  }

  void ServeAfterARestart(Executor& executor) {
    SCOPED_TRACE("restarted");
    const TempDir folder;
    const EngineOptions options{.kv_cache_bytes = kRoomyBytes,
                                .tiers = {.disk_directory = folder.path() / "blocks",
                                          .disk_bytes = kRoomyBytes,
                                          .state_directory = folder.path() / "state",
                                          .timeout = kPatience}};
    Start(executor, options);
    EXPECT_EQ(Serve({0}, output_tokens)[0].cached_tokens, 0);
    engine.reset();
    const auto reloaded = Must(Model::Load(ModelPath(GetParam())));
    const auto restarted = Must(reloaded->CreateExecutor(kRoomyOptions));
    Start(*restarted, options);
    EXPECT_EQ(Serve({0}, output_tokens)[0].restored_tokens["disk"], 48);
    engine.reset();
  }

  static constexpr std::chrono::seconds kPatience{30};
};

TEST_P(HybridExactnessTest, EveryPathGivesTheColdLogits) {
  const auto one_thread = Must(model->CreateExecutor({.kv_cache_bytes = kRoomyBytes}));
  const auto two_threads =
      Must(model->CreateExecutor({.threads = 2, .kv_cache_bytes = kRoomyBytes}));
  ServeCold(*one_thread);
  ServeFromCheckpoints(*two_threads);
  ServeBatched(*two_threads);
  ServeInRandomChunks(*two_threads);
  ServeInterrupted(*one_thread, 0);
  ServeInterrupted(*one_thread, kRoomyBytes);
  ServeAfterARestart(*one_thread);
}

INSTANTIATE_TEST_SUITE_P(Hybrids, HybridExactnessTest, testing::ValuesIn(HybridModels()),
                         ModelTest::Name);

class QuantisedHybridTest : public HybridExactnessTest {};

TEST_P(QuantisedHybridTest, EveryPathGivesTheColdLogits) {
  const auto executor = Must(model->CreateExecutor(WithEveryKvType()));
  ASSERT_TRUE(executor->info().layout.quantised());
  ServeCold(*executor);
  ServeFromCheckpoints(*executor);
  ServeInRandomChunks(*executor);
  engine.reset();
}

// With RoPE, with none, with M-RoPE, and with latent attention.
INSTANTIATE_TEST_SUITE_P(Hybrids, QuantisedHybridTest,
                         testing::Values("lfm2", "nemotron_h", "qwen35", "kimi-linear"),
                         ModelTest::Name);

// Tests that compare only generated text rely on this.
TEST(GeneratedLlamaTest, GreedyOutputDependsOnEveryBlockOfThePrompt) {
  const auto model = Must(Model::Load(ModelPath("llama")));
  const auto executor = Must(model->CreateExecutor(kRoomyOptions));
  const auto engine = Must(Engine::Create(*executor, {.kv_cache_bytes = kRoomyBytes}));
  const auto answer = [&](const std::vector<Token>& prompt) {
    const auto reply = std::make_shared<Reply>();
    Must(engine->Submit({.prompt = prompt,
                         .max_tokens = kOutputTokens,
                         .decoder = std::make_unique<GreedyDecoder>(reply)}));
    while (engine->Step(Engine::Clock::now())) {
    }
    return reply->tokens;
  };
  const std::vector<Token> prompt = SomeTokens(640, 1);
  const std::vector<Token> original = answer(prompt);
  for (size_t start = 0; start < prompt.size(); start += kDefaultBlockTokens) {
    std::vector<Token> changed = prompt;
    for (Token& token : std::span(changed).subspan(start, kDefaultBlockTokens)) ++token;
    EXPECT_NE(answer(changed), original) << start;
  }
}

class LongExactnessTest : public ModelTest {};

TEST_P(LongExactnessTest, ChunksThreadsAndBlockSizeDoNotMatterFarIntoTheContext) {
  const std::vector<Token> tokens = SomeTokens(1000, 3);
  const Logits expected =
      RunInChunks(*Must(model->CreateExecutor(kRoomyOptions)), tokens, 512).back();
  const auto other = Must(
      model->CreateExecutor({.threads = 2, .block_tokens = 64, .kv_cache_bytes = kRoomyBytes}));
  const Logits actual = RunInChunks(*other, tokens, 111).back();  // The last chunk is one token.
  EXPECT_EQ(std::memcmp(actual.data(), expected.data(), expected.size() * sizeof(float)), 0);
}

INSTANTIATE_TEST_SUITE_P(Models, LongExactnessTest, testing::ValuesIn(GeneratedModels()),
                         ModelTest::Name);
INSTANTIATE_TEST_SUITE_P(Hybrids, LongExactnessTest,
                         testing::Values("jamba", "lfm2", "granitehybrid", "qwen35"),
                         ModelTest::Name);

// One thread may still be in an operation when another starts the next. It takes many steps to
// show.
TEST(ChainedOperationsTest, ExpertsGiveTheLogitsOfOneThread) {
  const auto logits_on = [](int32_t threads, int32_t chunk_tokens) {
    ExecutorOptions options = kRoomyOptions;
    options.threads = threads;
    return RunInChunks(*Must(SharedModel("qwen3moe").CreateExecutor(options)), SomeTokens(3000, 1),
                       chunk_tokens, /*after_each_token=*/true);
  };
  EXPECT_TRUE(logits_on(2, 1) == logits_on(1, 500));
}

}  // namespace
}  // namespace kvkeep
