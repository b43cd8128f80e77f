// A fixture for tests that must hold for a hybrid model, and for one with no attention layer.
#pragma once

#include <gmock/gmock.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "support/fake_engine.h"
#include "support/prompts.h"

namespace kvkeep {

class StateTest : public testing::TestWithParam<std::string> {
 protected:
  static constexpr int64_t kStateBytes = 64 << 10;  // As much as 256 tokens of the hybrid's KV.

  static bool is_hybrid() { return GetParam() == "hybrid"; }

  // What holds `tokens` and so many states.
  int64_t Bytes(int32_t tokens, int32_t states) const {
    return layout.BlocksFor(tokens) * layout.RowBytes() + states * kStateBytes;
  }

  // A second call is a restart. By default the pool has room for everything.
  FakeEngine& Start(EngineOptions options = {}, const FakeTiers& tiers = {}) {
    if (options.kv_cache_bytes == 0) options.kv_cache_bytes = Bytes(16384, 128);
    return fake.emplace(std::move(options), tiers, FakeExecutor(layout));
  }

  int32_t Cached(std::vector<Token> prompt, int32_t max_tokens = 1) {
    return fake->Ask(std::move(prompt), max_tokens).cached_tokens;
  }

  // The hit that a prompt would have if it began with `tokens` of `prompt`. It changes nothing.
  int32_t HitAfter(std::vector<Token> prompt, int32_t tokens, std::string tenant = "") {
    prompt.resize(tokens);
    prompt.push_back(0);
    return fake->Explain({.prompt = std::move(prompt), .tenant = std::move(tenant)}).cached_tokens;
  }

  std::vector<Token> WithReply(const std::vector<Token>& prompt, int32_t tokens) {
    return Join(prompt, fake->executor().Expected(prompt, tokens));
  }

  int64_t checkpoints() const { return fake->stats().checkpoint_bytes / kStateBytes; }

  // Two state groups of unequal sizes.
  const std::vector<int64_t> state_bytes = {20'000, 20'000, 24'000};
  const Layout layout = is_hybrid() ? HybridFakeLayout(state_bytes, FakeLayout(), 41'000)
                                    : RecurrentFakeLayout(state_bytes, 16, 41'000);
  std::optional<FakeEngine> fake;
};

inline const auto kStateModels = testing::Values("hybrid", "recurrent");

}  // namespace kvkeep
