// Carries requests to the upstream, when the queue lets them go, and its replies back. One thread,
// the one in Run, owns the queue and every upstream call. Submit and Report are safe from any
// thread and do not block. The gate must outlive the HTTP server's Run.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <unordered_map>
#include <vector>

#include "kvkeep/admission.h"
#include "server/http/http.h"
#include "server/http/tenants.h"
#include "tools/client/http_client.h"
#include "tools/gate/gate_queue.h"
#include "tools/gate/upstream_load.h"

namespace kvkeep {

struct GateOptions {
  AdmissionOptions admission;
  int32_t max_num_seqs = 256;
  std::chrono::milliseconds metrics_interval{250};
};

struct GateRequest {
  HttpCall call;
  Responder responder;
  std::string tenant;
  std::optional<int32_t> priority;  // Empty for a request that does not queue.
  int64_t sequences = 1;
};

struct GateStats {
  double usage = 0;  // The last that was read.
  bool is_readable = false;
  ClassCounts running;
  ClassCounts waiting;
  int64_t overflowed = 0;
  int64_t timed_out = 0;
  int64_t unanswered = 0;  // Upstream calls that ended with no status.
  int64_t broken = 0;      // Those that ended during the body.
  int64_t server_errors = 0;
};

class Gate {
 public:
  Gate(const GateOptions& options, std::vector<HttpCall> metrics_pages);

  void Submit(GateRequest request);
  void Report(std::function<void(const GateStats&)> callback);  // Runs it on the gate's thread.

  void Run(const std::stop_token& stop);

 private:
  // From its arrival until its reply ends, it is refused, or its client leaves.
  struct ProxiedRequest {
    HttpCall call;  // Until it starts.
    Responder responder;
    std::string tenant;
    std::optional<HttpCallId> upstream_id;
    int64_t unqueued_bytes = 0;
    size_t unflushed_bytes = 0;
    bool has_head = false;
  };

  void Post(std::function<void()> task);
  void RunPosted();

  void Accept(GateRequest request);
  void Queue(RequestId id, int32_t priority, int64_t sequences);
  void Decide(Instant now);
  void Refuse(RequestId id, std::string_view message, std::string_view code, int64_t& count);
  void Start(RequestId id);
  void RelayHead(ProxiedRequest& proxied, const HttpHead& head);
  void RelayBytes(RequestId id, std::string_view bytes);
  void PauseUntilFlushed(RequestId id);
  void Finish(RequestId id, const HttpOutcome& outcome);
  void Forget(RequestId id);

  HttpClient client_;
  GateQueue queue_;
  LoadPoller poller_;
  std::unordered_map<RequestId, ProxiedRequest> proxied_;
  uint64_t num_accepted_ = 0;
  TenantShares unqueued_bytes_;
  GateStats counters_;
  bool upstream_is_failing_ = false;

  std::mutex mutex_;
  std::vector<std::function<void()>> posted_;  // Guarded by `mutex_`.
};

}  // namespace kvkeep
