// Requests of every kind on an Engine, whose decoders check each logit.
#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <optional>
#include <vector>

#include "lib/cache/drop_schedule.h"
#include "lib/engine/factory.h"
#include "simulator/event_check.h"
#include "simulator/simulation.h"
#include "support/checked_decoders.h"
#include "support/checked_scorer.h"
#include "support/fake_engine.h"
#include "support/prompts.h"

namespace kvkeep {
namespace {

using std::chrono::milliseconds;

constexpr int32_t kRounds = 250;

struct Asked {
  RequestId id{};
  std::vector<Token> prompt;
  int32_t max_tokens = 0;
  std::string tenant;
  std::string salt;
  std::string scope;
  bool is_beam_search = false;
  CheckedReplies replies;
  std::shared_ptr<CheckedScorer> scorer;  // Or null.
  bool cancelled = false;
  bool checked = false;
};

class EngineSimulation final : public Simulation {
 public:
  EngineSimulation(uint32_t seed, Coverage& coverage) : Simulation(seed, coverage) {
    ChooseOptions();
    ChooseBounds();
    if (seed % 4 == 0) {
      std::set<std::string> tenants = {"a", "b"};
      if (seed % 16 == 0) tenants.erase("b");
      if (seed % 8 == 4) salt_ = std::string(kKvEventsSaltPrefix) + salt_;
      events_.emplace(model_.info(), std::move(tenants), tiers_.disk.get(), coverage);
      options_.kv_event_sink = &events_->sink();
    }
    Start();
  }

  void Run() {
    for (int32_t round = 0; round < kRounds; ++round) {
      if (Below(7) == 0) Submit();
      if (Below(25) == 0 && !asked_.empty()) Cancel(asked_[Below(asked_.size())]);
      if (Below(10) == 0) Disturb();
      if (Below(40) == 0 && !asked_.empty()) Explain();
      if (Below(25) == 0 && !asked_.empty()) FailAStep();
      if (Below(200) == 0) Restart();
      Step();
    }
    Heal(fake_->io());
    const auto all_checked = [&] { return std::ranges::all_of(asked_, &Asked::checked); };
    for (int32_t step = 0; step < 100'000 && !all_checked(); ++step) Step();
    EXPECT_TRUE(all_checked()) << "a request never ended";
    EXPECT_EQ(fake_->stats().held_bytes, 0);
    NoteCoverage();
    CheckNothingOutlives(options_.cache_ttl, fake_->io());
    EXPECT_EQ(fake_->stats().checkpoint_bytes, 0);
  }

 private:
  void ChooseOptions() {
    const int32_t odd_bytes = Below(5000);
    options_ = {.kv_cache_bytes = AnyBytesFor(32 + Below(300)) + odd_bytes,
                .max_num_seqs = 1 + Below(8),
                .max_num_batched_tokens = 1 + Below(100),
                .enable_prefix_caching = tiers_.disk || tiers_.remote || Below(4) > 0,
                .admission = {.enable_priorities = Below(4) > 0,
                              .watermark = (1 + Below(10)) / 10.0,
                              .max_waiting_requests = Below(40),
                              .max_queue_time = milliseconds(500 + Below(20'000)),
                              .aging_time = milliseconds(1 + Below(500))},
                .tiers = {.ram_bytes = AnyRamBytes()},
                .cache_ttl = milliseconds(Below(4) == 0 ? 1 + Below(500) : 0),
                .cache_quota_bytes = {{"b", AnyQuotaBytes()}}};
  }

  void Start() {
    fake_.emplace(options_, tiers_, model_);
    if (events_) fake_->before_io = [this] { CheckEvents(); };
  }

  void CheckEvents() {
    for (const Asked& asked : asked_) {
      if (asked.checked) continue;
      for (const auto& reply : asked.replies) {
        for (const auto& path : reply->paths) events_->Learn(asked.tenant, asked.salt, path);
      }
    }
    if (!testing::Test::HasFailure()) {
      events_->Check(EngineFactory::ManagerOf(fake_->engine()), fake_->io().now);
    }
  }

  // Few, so that requests often have the same one. Recurrent layers allow none.
  void ChooseBounds() {
    if (layout().has_state()) return;
    for (int32_t count = Below(4); count > 0; --count) {
      ContextBound bound{.window_tokens = Below(2) == 0 ? 0 : Below(50), .sink_tokens = Below(20)};
      if (bound.window_tokens == 0 || Below(3) == 0) {
        bound.budget_tokens = bound.window_tokens + bound.sink_tokens + 1 + Below(80);
      }
      bounds_.push_back(bound);
    }
  }

  // Most prompts continue a part of a recent conversation, often on that one's terms.
  Request ChooseRequest() {
    Request request{.max_tokens = 1 + Below(80),
                    .priority = Below(2) == 0 ? 0 : Below(4) - 1,
                    .tenant = AnyTenant(),
                    .cache_salt = Below(6) == 0 ? salt_ : "",
                    .context_bound = bounds_[Below(bounds_.size())],
                    .resume_points = {Below(kContext)}};
    std::vector<Token>& prompt = request.prompt;
    if (!asked_.empty() && Below(4) > 0) {
      const Asked& earlier = asked_[asked_.size() - 1 - Below(1 + Below(asked_.size()))];
      prompt = earlier.replies.back()->paths.back();
      const int32_t divisor = 2 << Below(3);
      prompt.resize(prompt.size() - Below(prompt.size()) / divisor);
      if (Below(3) > 0) {
        request.tenant = earlier.tenant;
        request.context_bound = earlier.replies.back()->bound;
      }
    }
    const int32_t more =
        prompt.empty() ? 1 + Below(request.context_bound->drops() ? 160 : 60) : Below(20);
    prompt = Join(prompt, Prompt(random_(), more));
    const int32_t max_model_len = fake_->engine().max_model_len(*request.context_bound);
    prompt.resize(std::min<size_t>(prompt.size(), max_model_len - 1));
    return request;
  }

  void Submit() {
    Request request = ChooseRequest();
    if (Below(4) == 0) request.retention = {std::chrono::milliseconds(Below(2000)), Below(400)};
    const int32_t max_model_len = fake_->engine().max_model_len(*request.context_bound);
    Asked asked{.prompt = request.prompt,
                .max_tokens = std::min<int32_t>(request.max_tokens,
                                                max_model_len - std::ssize(request.prompt)),
                .tenant = request.tenant,
                .salt = request.cache_salt,
                .scope = ScopeOf(request.tenant, request.cache_salt),
                .is_beam_search = Below(8) == 0};
    const int32_t width =
        1 + Below(asked.is_beam_search ? fake_->engine().options().max_num_seqs : 3);
    asked.replies = asked.is_beam_search
                        ? AddCheckedBeams(request, model_, width, random_())
                        : AddCheckedDecoders(request, model_, Below(3) == 0 ? width : 1);
    for (const auto& reply : asked.replies) reply->deferrals = Below(4) == 0 ? Below(8) : 0;
    // Half of the replies repeat themselves, so that drafts are made, accepted and rejected.
    for (const auto& reply : asked.replies) reply->period = Below(2) == 0 ? 0 : 1 + Below(12);
    if (asked_.size() % 8 == 7)
      request.prompt_scorer = asked.scorer = std::make_shared<CheckedScorer>();
    const Result<RequestId> id = fake_->engine().Submit(std::move(request));
    // Beams start with a state each, beside their parent's.
    const int64_t beam_bytes = (width + 1) * fake_->engine().layout().StateBytes();
    const bool is_too_wide =
        asked.is_beam_search && width > 1 && beam_bytes > fake_->engine().options().kv_cache_bytes;
    ASSERT_EQ(id.has_value(), !is_too_wide);
    if (is_too_wide) return;
    asked.id = *id;
    asked_.push_back(std::move(asked));
  }

  void Cancel(Asked& asked) {
    if (asked.checked) return;  // After a restart its id is somebody else's.
    asked.cancelled = true;
    fake_->engine().Cancel(asked.id);
  }

  void Disturb() {
    const int32_t fault = Below(14);
    if (fault == 0) Erase(AnyTenant());
    if (fault == 1) fake_->engine().ResetPrefixCache([] {});
    DisturbTiers(fault, fake_->io());
    if (!events_ || !tiers_.disk) return;
    // In no order at all: heads before their tails, and tokens before their blocks.
    const int32_t part = Below(4);
    if (fault == 6)
      tiers_.disk->RemoveIf([&](const auto& entry) { return entry.serial % 4 == part; });
  }

  // The whole step, or only the sequences that compute what a recent request has as its last token.
  void FailAStep() {
    FakeExecutor& executor = fake_->executor();
    const Asked& recent = asked_[asked_.size() - 1 - Below(std::min<size_t>(asked_.size(), 4))];
    const Token token = recent.replies.back()->paths.back().back();
    const int32_t fault = Below(3);
    if (fault == 0) executor.FailNextStep();
    if (fault == 1) executor.set_overflowing_token(token);
    if (fault == 2) executor.set_nan_logit(token, 0);
    Step();
    executor.set_overflowing_token(-1);
    executor.set_nan_logit(-1, 0);
  }

  // Each token of a prompt is either a hit, or has one reason why not.
  void Explain() {
    const auto check = [has_state = layout().has_state()](const Explanation& explanation) {
      int32_t position = explanation.cached_tokens;
      for (const Miss& miss : explanation.misses) {
        EXPECT_EQ(miss.first_token, position);
        EXPECT_GT(miss.tokens, 0);
        EXPECT_TRUE(has_state || miss.reason < MissReason::kNoCheckpoint);
        position += miss.tokens;
      }
      EXPECT_EQ(position, explanation.prompt_tokens);
    };
    EXPECT_TRUE(fake_->engine().Explain(ChooseRequest(), check));
  }

  void Erase(const std::string& tenant) override {
    fake_->engine().Erase(tenant, [](const ErasureReport&) {});
    Step();
    ++erasures_[tenant];
  }

  // The stores first hear of any erasure, since there is no ledger here.
  void Restart() {
    Heal(fake_->io());
    fake_->io().now += std::chrono::seconds(3);
    for (int step = 0; step < 3; ++step) Step();
    if (!events_ || Below(3) == 0) MaybeFillStores();  // Or few restarts would find all tokens.
    NoteCoverage();
    for (Asked& asked : asked_) asked.cancelled = true;
    fake_.reset();
    if (events_) events_->Restart(disk_was_damaged_ || (tiers_.disk && tiers_.disk->full));
    Start();
    Note("restarts");
  }

  int64_t BytesInMemory() override {
    Step();
    return BytesInMemoryOf(fake_->stats());
  }

  void Step() {
    fake_->Step();
    EngineFactory::CheckInvariants(fake_->engine());
    const EngineStats stats = fake_->stats();
    EXPECT_LE(stats.checkpoint_bytes, stats.cached_bytes + stats.held_bytes);
    for (Asked& asked : asked_) {
      const auto ended = [](const auto& reply) { return reply->outcome.has_value(); };
      if (asked.checked || !std::ranges::all_of(asked.replies, ended)) continue;
      asked.checked = true;
      for (const auto& reply : asked.replies) Check(asked, *reply);
      if (asked.scorer && asked.replies.front()->steps > 0) CheckScores(asked);
    }
  }

  void CheckScores(const Asked& asked) {
    EXPECT_EQ(asked.scorer->scores,
              CheckedScorer::Expected(model_, asked.prompt, asked.replies.front()->bound));
    const int64_t remembered = std::ssize(asked.prompt) - 1 - asked.scorer->rows;
    EXPECT_LE(remembered, MostThatMayBeShared(asked)) << "tenants share scores";
    Note("remembered scores", remembered);
  }

  void Check(const Asked& asked, const CheckedReply& reply) {
    const Outcome& outcome = *reply.outcome;
    EXPECT_EQ(reply.wrong_logits, 0);
    EXPECT_EQ(outcome.completion_tokens, reply.steps);
    EXPECT_LE(outcome.cached_tokens, MostThatMayBeShared(asked)) << "tenants share blocks";
    NoteHit(outcome.cached_tokens);
    if (outcome.reason == FinishReason::kQueueFull ||
        outcome.reason == FinishReason::kQueueTimeout) {
      EXPECT_FALSE(reply.admitted) << "an admitted request was refused";
      ++coverage_["refusals"];
    } else if (outcome.reason == FinishReason::kFailed) {
      EXPECT_TRUE(outcome.error.starts_with("planned") || outcome.error.ends_with("NaN"));
      Note(reply.steps > 0 ? "failed replies" : "failed prefills");
    } else if (outcome.reason != FinishReason::kCancelled || !asked.cancelled) {
      EXPECT_EQ(outcome.reason, FinishReason::kLength);
      EXPECT_TRUE(reply.steps == asked.max_tokens || asked.is_beam_search);
      Note("beam searches that filled the pool", reply.steps < asked.max_tokens ? 1 : 0);
      Note("preempted beam searches", asked.is_beam_search ? outcome.preemptions : 0);
      Note("retained tokens", outcome.retained_tokens);
      CheckDrops(asked, reply);
      Note("forks", &reply != asked.replies.front().get() ? 1 : 0);
    }
  }

  void CheckDrops(const Asked& asked, const CheckedReply& reply) {
    const Outcome& outcome = *reply.outcome;
    ASSERT_EQ(outcome.dropped_tokens.has_value(), reply.bound.drops());
    if (!reply.bound.drops() || reply.steps < asked.max_tokens) return;
    const DropSchedule schedule(reply.bound, layout().block_tokens(), "");
    EXPECT_EQ(*outcome.dropped_tokens,
              schedule.DroppedTokensBy(outcome.prompt_tokens + outcome.completion_tokens - 2));
    if (*outcome.dropped_tokens == 0) return;
    const std::string kind = schedule.chooses() ? "budget" : "window";
    coverage_["hits past a drop of a " + kind] +=
        outcome.cached_tokens > schedule.PositionOf(0) ? 1 : 0;
    coverage_["preemptions under a " + kind] += outcome.preemptions;
  }

  // The longest prefix that another request of the same scope has had.
  int64_t MostThatMayBeShared(const Asked& asked) const {
    int64_t most = 0;
    for (const Asked& other : asked_) {
      if (&other == &asked || other.scope != asked.scope) continue;
      for (const auto& reply : other.replies) {
        const auto common =
            std::ranges::mismatch(asked.prompt, reply->paths.back()).in1 - asked.prompt.begin();
        // A beam search has also had paths that it gave up.
        const bool may_have_gone_on = other.is_beam_search && common >= std::ssize(other.prompt);
        most = std::max<int64_t>(most, may_have_gone_on ? kContext : common);
      }
    }
    return most;
  }

  void NoteCoverage() {
    const EngineStats stats = fake_->stats();
    Note("preemptions", stats.preemptions);
    Note("swaps", stats.swaps);
    for (size_t i = 0; i < stats.drafts.drafted_tokens.size(); ++i) {
      coverage_["accepted draft tokens"] += stats.drafts.accepted_tokens[i];
      coverage_["rejected draft tokens"] +=
          stats.drafts.drafted_tokens[i] - stats.drafts.accepted_tokens[i];
    }
    int64_t missed_tokens = 0;
    for (const auto& [reason, tokens] : stats.missed_tokens) {
      missed_tokens += tokens;
      if (reason >= MissReason::kNoCheckpoint) coverage_[std::string(NameOf(reason))] += tokens;
    }
    EXPECT_EQ(missed_tokens, stats.prefix_cache_queries - stats.prefix_cache_hits);
    NoteTiers(stats.tiers);
  }

  EngineOptions options_;
  std::vector<ContextBound> bounds_{1};
  std::vector<Asked> asked_;
  std::string salt_ = "salt";
  std::optional<EventCheck> events_;  // For a quarter of the seeds.
  std::optional<FakeEngine> fake_;
};

}  // namespace

void SimulateEngine(uint32_t seed, Coverage& coverage) { EngineSimulation(seed, coverage).Run(); }

}  // namespace kvkeep
