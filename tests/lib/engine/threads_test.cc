// Everything at once, on real threads and real stores. Worth most under ThreadSanitizer.
#include <gtest/gtest.h>

#include <array>
#include <atomic>
#include <chrono>
#include <future>
#include <thread>

#include "kvkeep/engine.h"
#include "lib/base/files.h"
#include "lib/store/remote/valkey_server.h"
#include "support/checked_decoders.h"
#include "support/fake_engine.h"
#include "support/prompts.h"
#include "support/temp_dir.h"

namespace kvkeep {
namespace {

class AwaitedDecoder final : public Decoder {
 public:
  explicit AwaitedDecoder(const std::shared_ptr<Reply>& reply) : greedy_(reply) {}

  std::future<void> ended() { return ended_.get_future(); }
  Choice Next(std::span<const float> logits) override { return greedy_.Next(logits); }

  void Finish(const Outcome& outcome) override {
    greedy_.Finish(outcome);
    ended_.set_value();
  }

 private:
  GreedyDecoder greedy_;
  std::promise<void> ended_;
};

void ActAsClient(Engine& engine, const FakeExecutor& model, int client) {
  const std::string tenant = client % 2 == 0 ? "a" : "b";
  for (int i = 0; i < 100; ++i) {
    const std::vector<Token> prompt = Prompt((i + client) % 7, 100 + i);
    const auto reply = std::make_shared<Reply>();
    auto decoder = std::make_unique<AwaitedDecoder>(reply);
    const std::future<void> ended = decoder->ended();
    const RequestId id = engine
                             .Submit({.prompt = prompt,
                                      .max_tokens = 20,
                                      .priority = i % 3 - 1,
                                      .tenant = tenant,
                                      .decoder = std::move(decoder)})
                             .value();
    if (i % 5 == 0) engine.Cancel(id);
    if (i % 40 == 39) engine.Erase(tenant, [](const ErasureReport&) {});
    const EngineStats stats = engine.stats();
    EXPECT_LE(stats.held_bytes + stats.cached_bytes, stats.capacity_bytes);
    EXPECT_LE(engine.ErasureEpoch(tenant), 4);
    ended.wait();
    EXPECT_EQ(reply->tokens, model.Expected(prompt, i % 5 == 0 ? std::ssize(reply->tokens) : 20));
  }
}

TEST(Threads, ClientsCancelsAndErasuresLeaveEveryAnswerRight) {
  const TempDir root;
  const remote::ValkeyServer valkey;
  ASSERT_TRUE(WritePrivateFile(root.path() / "key", std::string(32, 'k'), IfPresent::kKeep));
  FakeExecutor executor;
  const FakeExecutor model;
  const std::unique_ptr<Engine> engine =
      Engine::Create(executor, {.kv_cache_bytes = BytesFor(512),
                                .tiers = {.ram_bytes = BytesFor(256),
                                          .disk_directory = root.path() / "cache",
                                          .disk_bytes = 1 << 20,
                                          .remote_url = valkey.url(),
                                          .key_file = root.path() / "key",
                                          .state_directory = root.path() / "state",
                                          .timeout = std::chrono::seconds(5)}})
          .value();
  const std::jthread loop([&](const std::stop_token& stop) { engine->Run(stop); });
  {
    std::vector<std::jthread> clients(4);
    for (int client = 0; client < 4; ++client) {
      clients[client] = std::jthread(ActAsClient, std::ref(*engine), std::cref(model), client);
    }
  }
  const EngineStats stats = engine->stats();
  EXPECT_EQ(stats.held_bytes, 0);
  EXPECT_GT(stats.tiers.at(1).hit_blocks, 0);
  EXPECT_GT(stats.tiers.at(2).written_bytes, 0);
}

// Each task of a loop has a thread of its own.
class ThreadedExecutor final : public Executor {
 public:
  const ModelInfo& info() const override { return model_.info(); }
  Result<std::vector<std::span<const float>>> Execute(std::span<const StepSequence> step) override {
    return model_.Execute(step);
  }
  void ParallelFor(int32_t tasks, const std::function<void(int32_t)>& body) override {
    std::vector<std::jthread> threads(tasks);
    for (int32_t task = 0; task < tasks; ++task) threads[task] = std::jthread(body, task);
  }

 private:
  FakeExecutor model_;
};

// Passes calls on, and counts those that come on another thread than the one that made it.
class WatchedDecoder final : public Decoder {
 public:
  WatchedDecoder(std::unique_ptr<Decoder> inner, bool is_concurrent, std::atomic<int>& elsewhere)
      : inner_(std::move(inner)), is_concurrent_(is_concurrent), elsewhere_(elsewhere) {}

  bool is_concurrent() const override { return is_concurrent_; }
  void Admitted() override { inner_->Admitted(); }
  void Finish(const Outcome& outcome) override { inner_->Finish(outcome); }
  Choice Next(std::span<const float> logits) override { return inner_->Next(logits); }
  std::optional<Choice> NextBy(std::span<const float> logits,
                               Engine::Clock::time_point until) override {
    if (std::this_thread::get_id() != home_) ++elsewhere_;
    return inner_->NextBy(logits, until);
  }

 private:
  const std::unique_ptr<Decoder> inner_;
  const bool is_concurrent_;
  std::atomic<int>& elsewhere_;
  const std::thread::id home_ = std::this_thread::get_id();
};

TEST(Threads, OnlyConcurrentDecodersLeaveTheEnginesThread) {
  ThreadedExecutor executor;
  const FakeExecutor model;
  std::array<std::atomic<int>, 2> elsewhere{};  // [is concurrent]
  const auto engine = Engine::Create(executor, {.kv_cache_bytes = BytesFor(1024)}).value();
  CheckedReplies replies;
  for (int32_t i = 0; i < 4; ++i) {
    const bool is_concurrent = i > 0;
    Request request{.prompt = Prompt(i, 10), .max_tokens = 40};
    replies.push_back(AddCheckedDecoders(request, model, 1).front());
    replies.back()->period = 10;
    replies.back()->deferrals = i / 2;
    request.decoder = std::make_unique<WatchedDecoder>(std::move(request.decoder), is_concurrent,
                                                       elsewhere[is_concurrent ? 1 : 0]);
    ASSERT_TRUE(engine->Submit(std::move(request)));
  }
  while (engine->Step(Engine::Clock::now())) {
  }
  EXPECT_EQ(elsewhere[0], 0);
  EXPECT_GT(elsewhere[1], 0);
  EXPECT_EQ(engine->stats().generated_tokens, 4 * 40);
  for (const auto& reply : replies) EXPECT_EQ(reply->wrong_logits, 0);
}

}  // namespace
}  // namespace kvkeep
