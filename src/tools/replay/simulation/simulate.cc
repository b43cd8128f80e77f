#include "tools/replay/simulation/simulate.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <deque>
#include <limits>
#include <memory>
#include <utility>

#include "lib/base/units.h"
#include "tools/replay/simulation/replica.h"

namespace kvkeep::sim {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();
constexpr double kSearchPrecision = 1.03;
constexpr std::chrono::years kMaxTraceTime{10};

// Rows of blocks that hold every request of the trace at once, with its prefixes shared. With
// recurrent state, each row has room for a checkpoint.
int64_t RowsForEverything(const Trace& trace, const Deployment& deployment) {
  int64_t tokens = std::ssize(trace.requests) * 2 * deployment.layout.block_tokens() +
                   static_cast<int64_t>(trace.num_blocks) * trace.block_tokens;
  for (const TraceRequest& request : trace.requests) {
    tokens += std::min(request.output_tokens, deployment.max_context);
  }
  return tokens / deployment.layout.block_tokens();
}

// Refuses what the simulation itself could not hold, in memory or on its clock.
Status CheckSize(const Trace& trace, const Deployment& deployment, const ScaledModel& scaled) {
  if (deployment.pool_bytes < deployment.pool_row_bytes) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("the memory for KV is less than one block, of {}",
                            FormatByteSize(deployment.pool_row_bytes)));
  }
  // Pages are taken only as they are used, so no cache takes more than the trace can fill.
  const int64_t most_bytes =
      std::min(RowsForEverything(trace, deployment), kMaxSimulationBytes / kBlockAlignmentBytes) *
      RowAndStateBytes(scaled.layout());
  const auto tier = [&](int64_t bytes) { return std::min(scaled.InTier(bytes), most_bytes); };
  const int64_t replica_bytes = std::min(scaled.InPool(deployment.pool_bytes), most_bytes) +
                                tier(deployment.ram_bytes) + tier(deployment.disk_bytes);
  if (deployment.replicas * replica_bytes + tier(deployment.shared_bytes) >= kMaxSimulationBytes) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("simulating so many blocks would take over the limit of {} of memory; "
                            "give a larger --kv-block-size, smaller caches or a part of the trace",
                            FormatByteSize(kMaxSimulationBytes)));
  }
  const double seconds =
      std::ranges::max_element(trace.requests, {}, &TraceRequest::arrival_seconds)->arrival_seconds;
  if (Seconds(seconds / deployment.rate_scale) > kMaxTraceTime) {
    return Fail(ErrorCode::kInvalidArgument, "the trace lasts over the limit of ten years");
  }
  return {};
}

// A discrete-event simulation: it sends each request at its time, and between two of them runs the
// replica whose next event is earliest.
class TracePlayer {
 public:
  // It stops early once more than a twentieth of the requests have waited longer than `target`.
  TracePlayer(const Trace& trace, const Deployment& deployment, Routing routing, Seconds target)
      : trace_(trace),
        deployment_(deployment),
        target_(target),
        router_(routing, deployment.replicas, trace) {
    for (const TraceRequest& request : trace.requests) {
      if (request.input_tokens < deployment.max_context) arrivals_.push_back(&request);
    }
    std::ranges::stable_sort(arrivals_, {}, &TraceRequest::arrival_seconds);
    run_.too_long = std::ssize(trace.requests) - std::ssize(arrivals_);
  }

  Result<Run> Play() {
    if (const Status started = StartReplicas(); !started) return Fail(started.error());
    for (size_t index = 0; index < arrivals_.size() && !missed_target(); ++index) {
      const Seconds offset(arrivals_[index]->arrival_seconds / deployment_.rate_scale);
      const Instant at = kTraceStart + std::chrono::round<Instant::duration>(offset);
      RunUntil(at);
      Send(index, at);
    }
    RunUntil(Instant::max());
    for (const Replica& replica : replicas_) run_.preemptions += replica.preemptions();
    return run_;
  }

  bool missed_target() const { return 20 * late_ > std::ssize(arrivals_); }

 private:
  // Says the tokens that the trace has for its reply.
  class TraceDecoder final : public Decoder {
   public:
    TraceDecoder(TracePlayer& player, size_t index, int32_t replica, Instant sent_at)
        : player_(player),
          index_(index),
          replica_(replica),
          sent_at_(sent_at),
          position_(player.arrivals_[index]->input_tokens) {}

    void Prefilled(int32_t /*cached_tokens*/) override {
      player_.RecordWait(Seconds(player_.replicas_[replica_].now() - sent_at_).count());
    }

    Choice Next(std::span<const float> /*logits*/) override {
      const TraceRequest& request = *player_.arrivals_[index_];
      const Token token = TokenAt(player_.trace_, request, position_++);
      return {.token = token, .stop = position_ - request.input_tokens >= request.output_tokens};
    }

    ReplyEnding ending() const override { return player_.arrivals_[index_]->ending; }

    void Finish(const Outcome& outcome) override {
      if (outcome.reason != FinishReason::kCancelled) player_.RecordEnd(replica_, outcome);
    }

   private:
    TracePlayer& player_;
    const size_t index_;
    const int32_t replica_;
    const Instant sent_at_;
    int32_t position_;
  };

  Status StartReplicas() {
    if (arrivals_.empty()) {
      return Fail(ErrorCode::kInvalidArgument,
                  fmt::format("no request of the trace fits the model's context of {} tokens",
                              deployment_.max_context));
    }
    const ScaledModel scaled(deployment_);
    Status status = CheckSize(trace_, deployment_, scaled);
    const std::shared_ptr<StoreContents> shared =
        deployment_.shared_bytes > 0 ? MakeStoreContents(scaled.InTier(deployment_.shared_bytes))
                                     : nullptr;
    while (status && std::ssize(replicas_) < deployment_.replicas) {
      status = replicas_.emplace_back(deployment_, scaled).Start(shared);
    }
    return status;
  }

  void Send(size_t index, Instant at) {
    const TraceRequest& traced = *arrivals_[index];
    const int32_t replica = router_.Route(traced);
    Request request{.prompt = FirstTokens(trace_, traced, std::max(traced.input_tokens, 1)),
                    .max_tokens = std::max(traced.output_tokens, 1),
                    .priority = traced.priority,
                    .decoder = std::make_unique<TraceDecoder>(*this, index, replica, at)};
    // Mooncake's format never shows a later prompt to reach the checkpoints past there.
    if (deployment_.layout.has_state() && !trace_.from_request_log) {
      request.resume_points.push_back(EndOfFullBlocks(trace_, traced));
    }
    if (!replicas_[replica].Submit(std::move(request), at)) RecordEnd(replica, {});
  }

  // In order of time over all replicas, which may share a tier.
  void RunUntil(Instant end) {
    while (!missed_target()) {
      Replica& next = *std::ranges::min_element(replicas_, {}, &Replica::NextEvent);
      if (next.NextEvent() >= end) return;
      next.Advance();
    }
  }

  void RecordWait(double seconds) {
    run_.ttft_seconds.push_back(seconds);
    if (seconds > target_.count()) ++late_;
  }

  void RecordEnd(int32_t replica, const Outcome& outcome) {
    router_.Close(replica);
    // Every request asks for a token, so one that got none was refused.
    if (outcome.completion_tokens == 0) {
      ++run_.refused;
      return RecordWait(kNever);
    }
    run_.tokens.input += outcome.prompt_tokens;
    run_.tokens.cached += outcome.cached_tokens;
    run_.tokens.output += outcome.completion_tokens;
  }

  const Trace& trace_;
  const Deployment& deployment_;
  const Seconds target_;
  Router router_;
  std::vector<const TraceRequest*> arrivals_;
  Run run_;
  int64_t late_ = 0;
  std::deque<Replica> replicas_;  // Last, as they cancel what is left.
};

// Where none is given, the shared tier is this many times all the replicas' pools.
constexpr int64_t kExampleSharedPools = 4;

std::vector<Scenario> ScenariosFor(const Deployment& deployment) {
  if (deployment.replicas == 1) return {{.shared_bytes = deployment.shared_bytes}};
  const int64_t shared_bytes = deployment.shared_bytes > 0
                                   ? deployment.shared_bytes
                                   : kExampleSharedPools * deployment.replicas *
                                         std::min(deployment.pool_bytes, int64_t{1} << 46);
  return {{Routing::kRandom, 0},
          {Routing::kPrefixAware, 0},
          {Routing::kRandom, shared_bytes},
          {Routing::kPrefixAware, shared_bytes}};
}

}  // namespace

Result<Run> Simulate(const Trace& trace, const Deployment& deployment, Routing routing) {
  return TracePlayer(trace, deployment, routing, Seconds(kNever)).Play();
}

Result<std::optional<int64_t>> SmallestPoolBytes(const Trace& trace, Deployment deployment,
                                                 Routing routing, Seconds target) {
  // Twice, so that the watermark and the growth that admission expects never come into play.
  const int64_t most_rows = 2 * RowsForEverything(trace, deployment);
  // Doubles the pool until the target is met, and then bisects.
  int64_t too_few = 0;
  std::optional<int64_t> enough;
  int64_t rows =
      std::clamp<int64_t>(deployment.pool_bytes / deployment.pool_row_bytes, 1, most_rows);
  while (rows > too_few && rows != enough) {
    deployment.pool_bytes = rows * deployment.pool_row_bytes;
    TracePlayer player(trace, deployment, routing, target);
    if (const Result<Run> run = player.Play(); !run) return Fail(run.error());
    if (player.missed_target()) {
      too_few = rows;
    } else {
      enough = rows;
    }
    if (enough && static_cast<double>(*enough) <= kSearchPrecision * too_few) break;
    rows = enough ? (too_few + *enough) / 2 : std::min(2 * rows, most_rows);
  }
  return enough ? std::optional(*enough * deployment.pool_row_bytes) : std::nullopt;
}

Result<Study> RunStudy(const Trace& trace, const Deployment& deployment,
                       std::optional<Seconds> ttft_target) {
  Study study{.deployment = deployment,
              .ttft_target = ttft_target,
              .shared_is_example = deployment.replicas > 1 && deployment.shared_bytes == 0,
              .scenarios = ScenariosFor(deployment)};
  for (Scenario& scenario : study.scenarios) {
    Deployment variant = deployment;
    variant.shared_bytes = scenario.shared_bytes;
    Result<Run> run = Simulate(trace, variant, scenario.routing);
    if (!run) return Fail(run.error());
    scenario.run = std::move(*run);
    if (!ttft_target) continue;
    const auto smallest = SmallestPoolBytes(trace, variant, scenario.routing, *ttft_target);
    if (!smallest) return Fail(smallest.error());
    scenario.smallest_pool_bytes = *smallest;
  }
  for (const TraceRequest& request : trace.requests) {
    if (request.recorded_ttft_seconds) {
      study.recorded_ttft_seconds.push_back(*request.recorded_ttft_seconds);
    }
  }
  return study;
}

}  // namespace kvkeep::sim
