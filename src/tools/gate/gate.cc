#include "tools/gate/gate.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

#include "tools/gate/upstream.h"

namespace kvkeep {
namespace {

using Clock = std::chrono::steady_clock;

// After this much of a reply, no more is read until the client's socket has taken it.
constexpr size_t kWindowBytes = 64 << 10;
constexpr int64_t kMaxUnqueuedBytes = 256 << 20;
constexpr std::string_view kFull = "Too many requests are waiting. Try again later.";
constexpr std::string_view kLate = "The request waited too long for its turn. Try again later.";

std::chrono::milliseconds Until(Instant deadline, Instant now) {
  const Instant soon = std::clamp(deadline, now, now + std::chrono::minutes(1));
  return std::chrono::ceil<std::chrono::milliseconds>(soon - now);
}

}  // namespace

Gate::Gate(const GateOptions& options, std::vector<HttpCall> metrics_pages)
    : queue_(options.admission, options.max_num_seqs),
      poller_(client_, std::move(metrics_pages), options.metrics_interval,
              [this](const std::optional<UpstreamLoad>& reading) { queue_.Observe(reading); }),
      unqueued_bytes_(kMaxUnqueuedBytes, /*has_several_tenants=*/true) {}

void Gate::Submit(GateRequest request) {
  Post([this, request = std::move(request)]() mutable { Accept(std::move(request)); });
}

void Gate::Report(std::function<void(const GateStats&)> callback) {
  Post([this, callback = std::move(callback)] {
    GateStats stats = counters_;
    stats.usage = queue_.throttle().last_usage();
    stats.is_readable = queue_.throttle().is_readable();
    stats.running = queue_.running();
    stats.waiting = queue_.waiting();
    callback(stats);
  });
}

void Gate::Run(const std::stop_token& stop) {
  const std::stop_callback wake(stop, [this] { client_.Wake(); });
  while (!stop.stop_requested()) {
    RunPosted();
    const Instant now = Clock::now();
    Decide(now);
    poller_.StartIfDue(now);
    client_.Poll(Until(std::min(poller_.due_at(), queue_.NextDeadline(now)), now));
  }
}

void Gate::Post(std::function<void()> task) {
  const std::scoped_lock lock(mutex_);
  posted_.push_back(std::move(task));
  if (posted_.size() == 1) client_.Wake();
}

void Gate::RunPosted() {
  std::vector<std::function<void()>> tasks;
  {
    const std::scoped_lock lock(mutex_);
    tasks.swap(posted_);
  }
  for (const auto& task : tasks) task();
}

void Gate::Accept(GateRequest request) {
  const RequestId id{++num_accepted_};
  request.responder.OnAbandoned([this, id] { Post([this, id] { Forget(id); }); });
  ProxiedRequest arrived{std::move(request.call), request.responder, std::move(request.tenant)};
  ProxiedRequest& proxied = proxied_.emplace(id, std::move(arrived)).first->second;
  if (request.priority) return Queue(id, *request.priority, request.sequences);
  // It takes no slot in the upstream, so only the memory of its body is bounded.
  proxied.unqueued_bytes = std::ssize(proxied.call.body);
  if (!unqueued_bytes_.Take(proxied.tenant, proxied.unqueued_bytes) && proxied.unqueued_bytes > 0) {
    return Refuse(id, kFull, "queue_full", counters_.overflowed);
  }
  Start(id);
}

void Gate::Queue(RequestId id, int32_t priority, int64_t sequences) {
  const ProxiedRequest& proxied = proxied_.at(id);
  if (const int32_t most = queue_.MaxSequences(priority); sequences > most) {
    proxied.responder.Send(ErrorResponse(
        400,
        fmt::format("The request's prompts and choices make {} sequences, and at its priority the "
                    "gate runs at most {} at once. Send it in smaller parts.",
                    sequences, most),
        {}, "too_many_sequences"));
    return Forget(id);
  }
  const Instant now = Clock::now();
  queue_.Add({.id = id,
              .priority = priority,
              .tenant = proxied.tenant,
              .arrived_at = now,
              .count = static_cast<int32_t>(sequences)},
             std::ssize(proxied.call.body));
  Decide(now);
}

void Gate::Decide(Instant now) {
  const GateQueue::Decisions decisions = queue_.Decide(now);
  for (const RequestId id : decisions.started) Start(id);
  for (const RequestId id : decisions.overflowed) {
    Refuse(id, kFull, "queue_full", counters_.overflowed);
  }
  for (const RequestId id : decisions.timed_out) {
    Refuse(id, kLate, "queue_timeout", counters_.timed_out);
  }
}

void Gate::Refuse(RequestId id, std::string_view message, std::string_view code, int64_t& count) {
  ++count;
  proxied_.at(id).responder.Send(ErrorResponse(429, message, {}, code));
  Forget(id);
}

void Gate::Start(RequestId id) {
  ProxiedRequest& proxied = proxied_.at(id);
  proxied.upstream_id = client_.Start(
      std::move(proxied.call),
      {.on_head = [this, &proxied](const HttpHead& head) { RelayHead(proxied, head); },
       .on_data =
           [this, id](int /*status*/, std::string_view bytes) {
             RelayBytes(id, bytes);
             return true;
           },
       .on_end = [this, id](const HttpOutcome& outcome) { Finish(id, outcome); }});
}

void Gate::RelayHead(ProxiedRequest& proxied, const HttpHead& head) {
  proxied.has_head = true;
  if (head.status >= 500) ++counters_.server_errors;
  proxied.responder.BeginRelay(head.status, RelayedHeaders(head), IsEventStream(head));
}

void Gate::RelayBytes(RequestId id, std::string_view bytes) {
  ProxiedRequest& proxied = proxied_.at(id);
  proxied.responder.Relay(std::string(bytes));
  proxied.unflushed_bytes += bytes.size();
  if (proxied.unflushed_bytes < kWindowBytes) return;
  proxied.unflushed_bytes = 0;
  Post([this, id] { PauseUntilFlushed(id); });  // The client cannot be used from its own handler.
}

void Gate::PauseUntilFlushed(RequestId id) {
  const auto found = proxied_.find(id);
  if (found == proxied_.end()) return;
  const HttpCallId call = *found->second.upstream_id;
  client_.SetPaused(call, true);
  found->second.responder.OnceFlushed(
      [this, call] { Post([this, call] { client_.SetPaused(call, false); }); });
}

void Gate::Finish(RequestId id, const HttpOutcome& outcome) {
  const ProxiedRequest& proxied = proxied_.at(id);
  const bool failed = outcome.end != HttpEnd::kComplete || !proxied.has_head;
  if (failed) ++(proxied.has_head ? counters_.broken : counters_.unanswered);
  // Only the first of a series. The cause names the upstream's address, so tenants do not get it.
  if (failed && !upstream_is_failing_) spdlog::warn("An upstream call failed: {}", outcome.message);
  upstream_is_failing_ = failed;
  if (proxied.has_head) {
    proxied.responder.EndRelay(/*is_whole=*/!failed);
  } else {
    proxied.responder.Send(
        ErrorResponse(502, "The upstream server did not answer.", {}, "upstream_unavailable"));
  }
  Forget(id);
}

// Every request ends here, however it ends. A client may leave after that, so it can come twice.
void Gate::Forget(RequestId id) {
  const auto node = proxied_.extract(id);
  if (!node) return;
  const ProxiedRequest& proxied = node.mapped();
  if (proxied.upstream_id) client_.Cancel(*proxied.upstream_id);
  unqueued_bytes_.Release(proxied.tenant, proxied.unqueued_bytes);
  queue_.Remove(id);
}

}  // namespace kvkeep
