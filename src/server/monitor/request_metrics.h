// The metrics that come from following requests. Thread-safe.
#pragma once

#include <prometheus/histogram.h>
#include <prometheus/metric_family.h>

#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "server/http/tenants.h"
#include "server/monitor/class_latencies.h"
#include "server/monitor/request_record.h"

namespace kvkeep {

class RequestMetrics {
 public:
  RequestMetrics(const Tenants& tenants, int32_t max_model_len);

  void AddTenants(const Tenants& tenants);  // Starts the series of those that are new.

  // These three come at once, so that a long reply does not hide a slow start.
  void ObserveAdmission(Seconds wait, bool background) {
    by_class_.ObserveQueueTime(wait, background);
  }
  void ObserveFirstToken(Seconds wait, bool background);
  void ObserveTokenGap(Seconds gap, bool background);

  void ObserveEnd(const RequestRecord& record);

  // Without their names, tenants' counts are summed.
  std::vector<prometheus::MetricFamily> Collect(bool names_tenants) const;

 private:
  struct TenantTokens {
    int64_t prompt = 0;
    int64_t cached = 0;
  };

  std::vector<prometheus::MetricFamily> CollectCounters(bool names_tenants) const;

  ClassLatencies by_class_;
  prometheus::Histogram first_token_;
  prometheus::Histogram token_gap_;
  prometheus::Histogram mean_token_gap_;
  prometheus::Histogram queue_;
  prometheus::Histogram prefill_;
  prometheus::Histogram decode_;
  prometheus::Histogram inference_;
  prometheus::Histogram total_;
  prometheus::Histogram prompt_tokens_;
  prometheus::Histogram completion_tokens_;

  mutable std::mutex mutex_;
  std::map<FinishReason, int64_t> endings_;
  std::map<std::string, TenantTokens> tenants_;
  int64_t response_cache_hits_ = 0;
};

}  // namespace kvkeep
