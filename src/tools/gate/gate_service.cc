#include "tools/gate/gate_service.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "server/monitor/metric_families.h"
#include "tools/gate/rewrite.h"

namespace kvkeep {
namespace {

using Thread = Route::Thread;

Status Enqueue(const GateParts& parts, const Call& call) {
  Result<Rewritten> rewritten = Rewrite(call.request.body, call.tenant.name, parts.salt_key);
  if (!rewritten) return Fail(rewritten.error());
  parts.gate.Submit({.call = parts.upstream.Forward(call.request, std::move(rewritten->body)),
                     .responder = call.responder,
                     .tenant = call.tenant.name,
                     .priority = std::max(rewritten->priority, call.tenant.min_priority),
                     .sequences = rewritten->sequences});
  return {};
}

Status Pass(const GateParts& parts, const Call& call) {
  Result<std::string> body = std::string();
  if (call.request.method == "POST") {
    body = ScopeMedia(call.request.body, call.tenant.name, parts.salt_key);
  }
  if (!body) return Fail(body.error());
  parts.gate.Submit({.call = parts.upstream.Forward(call.request, std::move(*body)),
                     .responder = call.responder,
                     .tenant = call.tenant.name});
  return {};
}

std::vector<prometheus::ClientMetric> ByClass(const ClassCounts& counts) {
  return {Series(counts.interactive, {{"class", "interactive"}}),
          Series(counts.background, {{"class", "background"}})};
}

HttpResponse Metrics(const GateStats& stats) {
  return MetricsText({
      Family("kvkeep_gate_kv_cache_usage_ratio", "The upstream's KV usage, as last read.",
             stats.usage),
      Family("kvkeep_gate_gauge_readable", "1 if the last try to read it worked.",
             stats.is_readable ? 1 : 0),
      Family("kvkeep_gate_requests_running", "Sequences in the upstream.", ByClass(stats.running)),
      Family("kvkeep_gate_requests_waiting", "Sequences in the gate's queue.",
             ByClass(stats.waiting)),
      Family("kvkeep_gate_refusals_total", "Requests that the gate refused with 429.",
             {Series(stats.overflowed, {{"reason", "queue_full"}}),
              Series(stats.timed_out, {{"reason", "queue_timeout"}})}),
      Family("kvkeep_gate_upstream_errors_total", "Upstream calls that failed.",
             {Series(stats.unanswered, {{"reason", "no_answer"}}),
              Series(stats.broken, {{"reason", "broken"}}),
              Series(stats.server_errors, {{"reason", "status_5xx"}})}),
  });
}

HttpResponse Health(const GateStats& /*stats*/) {
  return {.content_type = "application/json", .body = R"({"status":"ok"})"};
}

// These need no key. They are answered by the gate's thread, which shows that it is alive.
Route Reported(std::string path, Thread thread, Gate& gate,
               HttpResponse (*format)(const GateStats&)) {
  return {
      "GET", std::move(path), thread,
      [&gate, format](const HttpRequest&, const Responder& responder) {
        gate.Report([responder, format](const GateStats& stats) { responder.Send(format(stats)); });
      }};
}

}  // namespace

// Any other route of the upstream could reach its cache with no salt.
HttpService MakeGateService(const GateParts& parts) {
  const auto guarded = [&](std::string method, std::string path, auto handler) {
    return GuardedRoute(std::move(method), std::move(path), Thread::kWorker, parts.tenants,
                        Access::kTenant, std::bind_front(handler, parts));
  };
  return ServiceFor(
      parts.tenants,
      {guarded("POST", "/v1/chat/completions", Enqueue),
       guarded("POST", "/v1/completions", Enqueue), guarded("POST", "/tokenize", Pass),
       guarded("GET", "/v1/models", Pass), Reported("/health", Thread::kIo, parts.gate, Health),
       Reported("/metrics", Thread::kIoPaced, parts.gate, Metrics)});
}

}  // namespace kvkeep
