#include "tools/bench/load.h"

#include <fmt/chrono.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <memory>
#include <unordered_map>

#include "tools/bench/sweep.h"
#include "tools/client/http_client.h"

namespace kvkeep::bench {
namespace {

using Clock = std::chrono::steady_clock;

constexpr double kTickMs = 100;  // How often to show progress and to look for a stop.

struct Exchange {
  Prompt prompt;
  ReplyReader reader;
  Sample sample;
};

// Runs one step. A request's times count from when it was due, not from when it could be sent, so a
// stall is charged to every request that it held up (no coordinated omission). After a stop, the
// client still has handlers that point here, and is fit only to be destroyed.
class StepDriver {
 public:
  StepDriver(const Endpoint& endpoint, HttpClient& client, const WorkloadSettings& workload,
             const Load& load)
      : endpoint_(endpoint),
        client_(client),
        output_tokens_(workload.output_tokens),
        workload_(workload, load),
        progress_{.load = load},
        due_ms_(load.rate > 0 ? workload_.ArrivalTimesMs()
                              : std::vector<double>(std::min(load.concurrency, load.requests))) {}

  Step Run(const Control& control) && {
    control.on_progress(progress_);
    start_ = Clock::now();
    double shown_ms = 0;
    while (progress_.ended < progress_.load.requests && !*control.stop) {
      while (WaitMs() <= 0) Send();
      // Rounded down: a request that is sent late would be charged for it.
      client_.Poll(std::chrono::milliseconds(static_cast<int>(std::max(0.0, WaitMs()))));
      if (NowMs() < shown_ms + kTickMs) continue;
      shown_ms = NowMs();
      control.on_progress(progress_);
    }
    const double duration_s = NowMs() / 1000;
    control.on_progress(progress_);
    std::ranges::stable_sort(samples_, {}, &Sample::due_ms);
    Step step = {progress_.load, Summarize(samples_, duration_s), std::move(samples_)};
    for (auto& [cause, count] : failures_) step.summary.failures.push_back(std::move(count));
    return step;
  }

 private:
  double NowMs() const {
    return std::chrono::duration<double, std::milli>(Clock::now() - start_).count();
  }

  // Until the next request can be sent, or the next tick.
  double WaitMs() const {
    if (num_sent_ == due_ms_.size() || client_.num_active() >= progress_.load.concurrency ||
        !workload_.is_ready()) {
      return kTickMs;
    }
    return std::min(kTickMs, due_ms_[num_sent_] - NowMs());
  }

  void Send() {
    // Both handlers use it, after this call has returned.
    const auto exchange = std::make_shared<Exchange>(Exchange{.prompt = workload_.Next()});
    Sample& sample = exchange->sample;
    sample.due_ms = due_ms_[num_sent_++];
    const auto warmed = warm_since_ms_.find(exchange->prompt.prefix_id);
    sample.is_warm = warmed != warm_since_ms_.end() && warmed->second <= sample.due_ms;
    client_.Start(
        endpoint_.Request(exchange->prompt.messages, output_tokens_),
        {.on_data =
             [this, exchange](int status, std::string_view bytes) {
               const bool wants_more = exchange->reader.Feed(status, bytes, NowMs());
               NoteFirstToken(exchange->prompt, exchange->reader.first_token_ms());
               return wants_more;
             },
         .on_end = [this, exchange](const HttpOutcome& end) { End(std::move(*exchange), end); }});
    sample.sent_ms = NowMs() - sample.due_ms;
  }

  void NoteFirstToken(const Prompt& prompt, std::optional<double> time_ms) {
    if (time_ms) warm_since_ms_.try_emplace(prompt.prefix_id, *time_ms);
  }

  void End(Exchange exchange, const HttpOutcome& outcome) {
    const double now_ms = NowMs();
    Reply reply = std::move(exchange.reader).Finish(outcome);
    NoteFirstToken(exchange.prompt, reply.first_token_ms);
    Sample& sample = samples_.emplace_back(std::move(exchange.sample));
    if (reply.first_token_ms) sample.ttft_ms = *reply.first_token_ms - sample.due_ms;
    sample.total_ms = now_ms - sample.due_ms;
    sample.usage = reply.usage;
    sample.gaps_ms = std::move(reply.gaps_ms);
    if (reply.failure) {
      sample.failure = reply.failure->cause;
      CountFailure(*reply.failure);
    }
    workload_.Finish(std::move(exchange.prompt),
                     reply.failure ? std::nullopt : std::optional(std::move(reply.text)));
    ++progress_.ended;
    // At a fixed concurrency, each request that ends makes another one due.
    if (due_ms_.size() < progress_.load.requests) due_ms_.push_back(now_ms);
  }

  void CountFailure(const Failure& failure) {
    FailureCount& count = failures_[failure.cause];
    if (count.count == 0) count = {failure.cause, 0, endpoint_.Quote(failure.message)};
    ++count.count;
    ++progress_.failed;
  }

  const Endpoint& endpoint_;
  HttpClient& client_;
  int32_t output_tokens_;
  Workload workload_;
  Progress progress_;
  std::vector<double> due_ms_;  // Of each request, as far as that is known yet.
  size_t num_sent_ = 0;
  Clock::time_point start_;
  std::unordered_map<int32_t, double> warm_since_ms_;  // By prefix.
  std::vector<Sample> samples_;
  std::map<std::string, FailureCount> failures_;
};

}  // namespace

Result<Run> Measure(const EndpointOptions& options, const Settings& settings,
                    const Control& control) {
  if (const Status status = Check(settings); !status) return Fail(status.error());
  HttpClient client;
  const Result<Endpoint> endpoint = Endpoint::Open(options, client, *control.stop);
  if (!endpoint) return Fail(endpoint.error());

  const auto now = std::chrono::floor<std::chrono::seconds>(std::chrono::system_clock::now());
  Run run = {.started_at = fmt::format("{:%FT%TZ}", now),
             .url = endpoint->Quote(endpoint->options().url),
             .model = endpoint->Quote(endpoint->options().model),
             .uses_completions = options.uses_completions,
             .ignore_eos = endpoint->options().ignore_eos,
             .workload = settings.workload,
             .sweep = settings.sweep};
  std::optional<double> value = settings.sweep_values.empty() ? 0 : settings.sweep_values.front();
  while (value) {
    run.steps.push_back(
        StepDriver(*endpoint, client, settings.workload, LoadAt(settings, *value)).Run(control));
    // A search goes back to halve a gap, and the cliff is found among neighbours.
    std::ranges::sort(run.steps, {},
                      [&](const Step& step) { return SweptValue(run.sweep, step.load); });
    run.was_interrupted = *control.stop;
    value = run.was_interrupted ? std::nullopt : NextSweepValue(settings, run);
  }
  run.cliff = FindCliff(run);
  return run;
}

}  // namespace kvkeep::bench
