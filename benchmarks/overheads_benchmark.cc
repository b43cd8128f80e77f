// The share of time that the engine takes for itself: all of Engine::Step but the executor and the
// sampler. The model is real, so the engine finds the CPU's caches as cold as it does in a server.
// Prints JSON, which overheads.py reads.
#include <fmt/format.h>

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <random>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "kvkeep/engine.h"
#include "lib/base/check.h"
#include "lib/base/instant.h"
#include "server/llama/model.h"
#include "server/llama/sampler.h"

namespace kvkeep {
namespace {

constexpr int32_t kSequences = 256;
constexpr int32_t kPromptTokens = 512;
constexpr int32_t kPromptsInPool = 3;
constexpr int32_t kTimedPrompts = 6;

template <typename T>
T OrExit(Result<T> result) {
  if (result) return std::move(*result);
  fmt::print(stderr, "{}\n", result.error().message);
  std::_Exit(1);
}

struct Times {
  std::string Json(int32_t count) const {
    return fmt::format(R"({{"total_s": {}, "engine_s": {}, "sampler_s": {}}})",
                       steps.count() / count, (steps - executor - sampler).count() / count,
                       sampler.count() / count);
  }

  Seconds steps{};
  Seconds executor{};
  Seconds sampler{};
};

template <typename Work>
auto Timed(Seconds& total, const Work& work) {
  const Instant start = Engine::Clock::now();
  auto result = work();
  total += Engine::Clock::now() - start;
  return result;
}

class TimedExecutor final : public Executor {
 public:
  TimedExecutor(Executor& executor, Times& times) : executor_(executor), times_(times) {}

  const ModelInfo& info() const override { return executor_.info(); }

  Result<std::vector<std::span<const float>>> Execute(std::span<const StepSequence> step) override {
    return OrExit(Timed(times_.executor, [&] { return executor_.Execute(step); }));
  }

 private:
  Executor& executor_;
  Times& times_;
};

class TimedDecoder final : public Decoder {
 public:
  TimedDecoder(Times& times, const bool& is_greedy) : times_(times), is_greedy_(is_greedy) {}

  Choice Next(std::span<const float> logits) override {
    Sampler& sampler = is_greedy_ ? greedy_ : random_;
    return {.token = Timed(times_.sampler, [&] { return sampler.Next(logits); }).chosen.token};
  }

  void Finish(const Outcome& /*outcome*/) override {}

 private:
  Times& times_;
  const bool& is_greedy_;
  Sampler greedy_{SamplingOptions{.temperature = 0}, {}};
  Sampler random_{SamplingOptions{.seed = 1}, {}};
};

class TimedEngine {
 public:
  TimedEngine(Executor& executor, int32_t pool_tokens, bool caching)
      : executor_(executor, times_),
        engine_(OrExit(Engine::Create(
            executor_,
            {.kv_cache_bytes = executor.info().layout.PeakBytes(pool_tokens, kPromptTokens),
             .max_num_seqs = kSequences,
             .enable_prefix_caching = caching,
             .num_speculative_tokens = 0}))) {}

  void Submit(std::vector<Token> prompt, int32_t max_tokens) {
    OrExit(engine_->Submit({.prompt = std::move(prompt),
                            .max_tokens = max_tokens,
                            .decoder = std::make_unique<TimedDecoder>(times_, is_greedy_)}));
  }

  bool Step() {
    return Timed(times_.steps, [&] { return engine_->Step(Engine::Clock::now()); });
  }

  void set_greedy(bool is_greedy) { is_greedy_ = is_greedy; }
  Times TakeTimes() { return std::exchange(times_, Times()); }
  EngineStats stats() const { return engine_->stats(); }

 private:
  Times times_;
  bool is_greedy_ = true;
  TimedExecutor executor_;
  std::unique_ptr<Engine> engine_;
};

// With one seed, a longer prompt continues a shorter one.
std::vector<Token> RandomTokens(uint32_t seed, int32_t count) {
  std::mt19937 random(seed);
  std::vector<Token> tokens(count);
  for (Token& token : tokens) token = static_cast<Token>(300 + random() % 700);
  return tokens;
}

// The sequences share a prefix, which makes the model's step shorter and the engine's no shorter.
// In a block's worth of steps each of them fills one block and starts another.
std::string DecodeTimes(Executor& executor) {
  const int32_t steps = executor.info().layout.block_tokens();
  TimedEngine engine(executor, kPromptTokens + kSequences * 8 * steps, /*caching=*/true);
  for (int32_t sequence = 0; sequence < kSequences; ++sequence) {
    std::vector<Token> prompt = RandomTokens(0, kPromptTokens);
    for (const Token token : RandomTokens(1 + sequence, 1 + sequence % steps)) {
      prompt.push_back(token);
    }
    engine.Submit(std::move(prompt), 5 * steps);
  }
  for (int64_t generated = 0; generated < kSequences;) {
    const int64_t before = engine.stats().generated_tokens;
    KVKEEP_CHECK(engine.Step());
    generated = engine.stats().generated_tokens - before;
  }
  const auto measure = [&](bool is_greedy) {
    engine.set_greedy(is_greedy);
    engine.TakeTimes();
    const int64_t before = engine.stats().generated_tokens;
    for (int32_t step = 0; step < steps; ++step) engine.Step();
    KVKEEP_CHECK(engine.stats().generated_tokens - before == int64_t{kSequences} * steps);
    return engine.TakeTimes().Json(steps);
  };
  const std::string greedy = measure(true);
  return fmt::format(R"("greedy": {}, "random": {})", greedy, measure(false));
}

// The first prompts fill the pool, so that with caching each later block evicts one.
std::string PromptTimes(Executor& executor, bool caching) {
  TimedEngine engine(executor, kPromptsInPool * kPromptTokens, caching);
  for (int32_t prompt = 0; prompt < kPromptsInPool + kTimedPrompts; ++prompt) {
    if (prompt == kPromptsInPool) engine.TakeTimes();
    engine.Submit(RandomTokens(prompt, kPromptTokens), 1);
    while (engine.Step()) {
    }
  }
  KVKEEP_CHECK(engine.stats().prefix_cache_hits == 0);
  return engine.TakeTimes().Json(kTimedPrompts);
}

}  // namespace
}  // namespace kvkeep

int main(int argc, char** argv) {
  const auto threads = static_cast<int32_t>(argc == 3 ? std::strtol(argv[2], nullptr, 10) : 0);
  if (threads < 1) {
    fmt::print(stderr, "Usage: overheads_benchmark GGUF THREADS\n");
    return 2;
  }
  const auto model = kvkeep::OrExit(kvkeep::Model::Load(argv[1]));
  const auto executor = kvkeep::OrExit(model->CreateExecutor(
      {.threads = threads, .max_step_sequences = kvkeep::kSequences, .kv_cache_bytes = 1 << 30}));
  const std::string decode = kvkeep::DecodeTimes(*executor);
  const std::string caching = kvkeep::PromptTimes(*executor, true);
  const std::string no_caching = kvkeep::PromptTimes(*executor, false);
  fmt::print(R"({{{}, "caching": {}, "no_caching": {}}})", decode, caching, no_caching);
}
