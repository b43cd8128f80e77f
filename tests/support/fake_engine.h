// The real engine on a FakeExecutor and fake stores, stepped by the test on a clock of its own.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/engine.h"
#include "lib/store/backends.h"
#include "support/fake_executor.h"
#include "support/fake_io.h"
#include "support/fake_store.h"
#include "support/greedy_decoder.h"

namespace kvkeep {

// The budget that holds `tokens` in every layer of `layout`, with one recurrent state if it has
// any.
int64_t BytesFor(int32_t tokens, const Layout& layout = FakeLayout());

// The RAM tier is real, and comes from the engine's options.
struct FakeTiers {
  std::shared_ptr<FakeStorage> disk;
  std::shared_ptr<FakeStorage> remote;
  std::filesystem::path ledger_directory;
};

// They borrow `io`, for their queues and their clock.
TierBackends FakeBackends(const Layout& layout, const TierOptions& options, const FakeTiers& tiers,
                          FakeIo& io, const std::string& numerics_id = "fake");

class FakeEngine {
 public:
  explicit FakeEngine(EngineOptions options, const FakeTiers& tiers = {},
                      FakeExecutor executor = FakeExecutor());

  FakeExecutor& executor() { return executor_; }
  FakeIo& io() { return io_; }
  Engine& engine() { return *engine_; }
  EngineStats stats() const { return engine_->stats(); }
  TierStats tier(std::string_view name) const;
  const std::string& notices() const { return notices_; }

  // The request must be accepted. It gets a greedy decoder.
  std::shared_ptr<Reply> Submit(Request request);
  std::shared_ptr<Reply> Submit(std::vector<Token> prompt, int32_t max_tokens);

  // A step takes a millisecond, and `token_time` for each token. Then the I/O that is due runs.
  bool Step();
  void RunAll();  // Until no request is left.
  void RunFor(Instant::duration time);

  // Submits, runs everything, and requires the answer that a cold run gives.
  Outcome Ask(Request request);
  Outcome Ask(std::vector<Token> prompt, int32_t max_tokens = 4);

  // The question must be accepted.
  Explanation Explain(Request request);

  ErasureReport Erase(const std::string& tenant);

  Instant::duration token_time = std::chrono::milliseconds(1);
  std::function<void()> before_io;  // If set, it is called after each step.

 private:
  FakeExecutor executor_;
  FakeIo io_;
  std::string notices_;
  std::unique_ptr<Engine> engine_;
};

}  // namespace kvkeep
