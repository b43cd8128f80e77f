#include "support/fake_engine.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "lib/cache/kv_cache.h"
#include "lib/engine/factory.h"

namespace kvkeep {

int64_t BytesFor(int32_t tokens, const Layout& layout) {
  return tokens == 0 ? 0
                     : layout.PeakBytes(1, 1) + (layout.BlocksFor(tokens) - 1) * layout.RowBytes();
}

TierBackends FakeBackends(const Layout& layout, const TierOptions& options, const FakeTiers& tiers,
                          FakeIo& io, const std::string& numerics_id) {
  TierBackends backends;
  if (options.ram_bytes > 0) {
    backends.ram = RamStore::Create(SizeClassBytes(layout), options.ram_bytes).value();
  }
  if (tiers.disk) {
    backends.stores.push_back({"disk", Keyring::Reach::kLocal,
                               OpenFakeStore(tiers.disk, numerics_id),
                               options.disk_write_bytes_per_second});
  }
  if (tiers.remote) {
    backends.stores.push_back(
        {"remote", Keyring::Reach::kShared, OpenFakeStore(tiers.remote, numerics_id)});
  }
  backends.ledger_directory = tiers.ledger_directory;
  backends.make_queue = [&io](Lane lane) { return io.MakeQueue(lane); };
  backends.now = [&io] { return io.now; };
  return backends;
}

FakeEngine::FakeEngine(EngineOptions options, const FakeTiers& tiers, FakeExecutor executor)
    : executor_(std::move(executor)) {
  TierBackends backends = FakeBackends(
      executor_.info().layout, options.tiers, tiers, io_,
      options.numerics_id.empty() ? executor_.info().numerics_id : options.numerics_id);
  options.on_notice = [this](std::string_view notice) { notices_.append(notice) += '\n'; };
  engine_ = EngineFactory::Create(executor_, options, std::move(backends)).value();
}

TierStats FakeEngine::tier(std::string_view name) const {
  const std::vector<TierStats> tiers = stats().tiers;
  return tiers.at(std::ranges::find(tiers, name, &TierStats::name) - tiers.begin());
}

std::shared_ptr<Reply> FakeEngine::Submit(Request request) {
  auto reply = std::make_shared<Reply>();
  request.decoder = std::make_unique<GreedyDecoder>(reply);
  reply->id = engine_->Submit(std::move(request)).value();
  return reply;
}

std::shared_ptr<Reply> FakeEngine::Submit(std::vector<Token> prompt, int32_t max_tokens) {
  return Submit({.prompt = std::move(prompt), .max_tokens = max_tokens});
}

bool FakeEngine::Step() {
  const int64_t computed_before = stats().computed_tokens;
  const bool computed = engine_->Step(io_.now);
  if (before_io) before_io();
  io_.now += std::chrono::milliseconds(1);
  io_.Run();
  io_.now += token_time * (stats().computed_tokens - computed_before);
  return computed;
}

void FakeEngine::RunAll() {
  for (int32_t idle_steps = 0; idle_steps < 100'000;) {
    idle_steps = Step() ? 0 : idle_steps + 1;
    const EngineStats now = stats();
    if (idle_steps > 0 && now.requests_running + now.requests_waiting == 0) return;
  }
  FAIL() << "the engine is stuck";
}

void FakeEngine::RunFor(Instant::duration time) {
  for (const Instant end = io_.now + time; io_.now < end;) Step();
}

Explanation FakeEngine::Explain(Request request) {
  std::optional<Explanation> answer;
  const Status asked =
      engine_->Explain(std::move(request), [&](const Explanation& given) { answer = given; });
  while (asked && !answer) Step();
  return answer.value();
}

ErasureReport FakeEngine::Erase(const std::string& tenant) {
  std::optional<ErasureReport> report;
  engine_->Erase(tenant, [&](const ErasureReport& done) { report = done; });
  while (!report) Step();
  return *report;
}

Outcome FakeEngine::Ask(Request request) {
  const std::vector<Token> expected =
      executor_.Expected(request.prompt, request.max_tokens,
                         request.context_bound.value_or(engine_->options().context_bound));
  const std::shared_ptr<Reply> reply = Submit(std::move(request));
  RunAll();
  EXPECT_EQ(reply->tokens, expected);
  return reply->outcome.value();
}

Outcome FakeEngine::Ask(std::vector<Token> prompt, int32_t max_tokens) {
  return Ask({.prompt = std::move(prompt), .max_tokens = max_tokens});
}

}  // namespace kvkeep
