#include "server/monitor/request_metrics.h"

#include <utility>

#include "server/monitor/metric_families.h"

namespace kvkeep {
namespace {

using prometheus::ClientMetric;
using prometheus::Histogram;
using prometheus::MetricFamily;
using Bounds = Histogram::BucketBoundaries;

// vLLM's bounds, so that rules written for its buckets keep their meaning.
const Bounds kTokenGapBounds = {0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5,
                                0.75, 1,     2.5,  5,     7.5, 10,   20,  40,  80};
const Bounds kRequestBounds = {0.3, 0.5, 0.8, 1,  1.5, 2,   2.5, 5,   10,   15,  20,
                               30,  40,  50,  60, 120, 240, 480, 960, 1920, 7680};

// 1, 2, 5, 10, 20 and so on.
Bounds TokenBounds(int32_t most) {
  Bounds bounds;
  for (int64_t power = 1; power <= most; power *= 10) {
    for (const int64_t bound : {power, 2 * power, 5 * power}) {
      if (bound <= most) bounds.push_back(static_cast<double>(bound));
    }
  }
  return bounds;
}

}  // namespace

RequestMetrics::RequestMetrics(const Tenants& tenants, int32_t max_model_len)
    : first_token_(FirstTokenBounds()),
      token_gap_(kTokenGapBounds),
      mean_token_gap_(kTokenGapBounds),
      queue_(kRequestBounds),
      prefill_(kRequestBounds),
      decode_(kRequestBounds),
      inference_(kRequestBounds),
      total_(kRequestBounds),
      prompt_tokens_(TokenBounds(max_model_len)),
      completion_tokens_(TokenBounds(max_model_len)) {
  // Series exist from the start, or a rate would miss their first event.
  using enum FinishReason;
  for (const FinishReason reason :
       {kStop, kLength, kCancelled, kFailed, kQueueFull, kQueueTimeout}) {
    endings_[reason] = 0;
  }
  AddTenants(tenants);
}

void RequestMetrics::AddTenants(const Tenants& tenants) {
  const std::scoped_lock lock(mutex_);
  for (const Tenant& tenant : tenants.all()) tenants_.try_emplace(tenant.name);
}

void RequestMetrics::ObserveFirstToken(Seconds wait, bool background) {
  first_token_.Observe(wait.count());
  by_class_.ObserveFirstToken(wait, background);
}

void RequestMetrics::ObserveTokenGap(Seconds gap, bool background) {
  token_gap_.Observe(gap.count());
  by_class_.ObserveTokenGap(gap, background);
}

void RequestMetrics::ObserveEnd(const RequestRecord& record) {
  {
    const std::scoped_lock lock(mutex_);
    for (const FinishReason reason : record.reasons) ++endings_[reason];
    if (!IsComplete(record.reasons.front())) return;
    tenants_[record.tenant].prompt += record.prompt_tokens;
    tenants_[record.tenant].cached += record.cached_tokens;
    if (record.from_response_cache) ++response_cache_hits_;
  }
  total_.Observe(record.ended_after.count());
  // A shared reply had no queue, prefill or decode of its own, and would only flatter these.
  if (record.from_response_cache) return;
  const auto choices = static_cast<double>(record.reasons.size());
  const double tokens_each = static_cast<double>(record.completion_tokens) / choices;
  const Seconds decode = record.ended_after - *record.first_token_after;
  queue_.Observe(record.admitted_after->count());
  prefill_.Observe((*record.first_token_after - *record.admitted_after).count());
  decode_.Observe(decode.count());
  inference_.Observe((record.ended_after - *record.admitted_after).count());
  if (tokens_each > 1) mean_token_gap_.Observe(decode.count() / (tokens_each - 1));
  prompt_tokens_.Observe(static_cast<double>(record.prompt_tokens));
  completion_tokens_.Observe(static_cast<double>(record.completion_tokens));
}

std::vector<MetricFamily> RequestMetrics::Collect(bool names_tenants) const {
  std::vector<MetricFamily> families = CollectCounters(names_tenants);
  const auto add = [&](const char* name, const char* help, const Histogram& histogram) {
    families.push_back(Distribution(name, help, {histogram.Collect()}));
  };
  add("vllm:time_to_first_token_seconds", "From arrival to the first token.", first_token_);
  add("vllm:inter_token_latency_seconds", "Between a reply's tokens.", token_gap_);
  add("vllm:request_time_per_output_token_seconds", "A request's mean of that.", mean_token_gap_);
  add("vllm:request_queue_time_seconds", "From arrival to admission.", queue_);
  add("vllm:request_prefill_time_seconds", "From admission to the first token.", prefill_);
  add("vllm:request_decode_time_seconds", "From the first token to the last.", decode_);
  add("vllm:request_inference_time_seconds", "From admission to the last token.", inference_);
  add("vllm:e2e_request_latency_seconds", "From arrival to the last token.", total_);
  add("vllm:request_prompt_tokens", "A request's prompt tokens.", prompt_tokens_);
  add("vllm:request_generation_tokens", "A request's generated tokens.", completion_tokens_);
  for (MetricFamily& family : by_class_.Collect()) families.push_back(std::move(family));
  return families;
}

std::vector<MetricFamily> RequestMetrics::CollectCounters(bool names_tenants) const {
  const std::scoped_lock lock(mutex_);
  std::vector<ClientMetric> endings;
  std::vector<ClientMetric> refusals;
  for (const auto& [reason, count] : endings_) {
    const bool refused =
        reason == FinishReason::kQueueFull || reason == FinishReason::kQueueTimeout;
    (refused ? refusals : endings)
        .push_back(
            Series(count, {{refused ? "reason" : "finished_reason", std::string(NameOf(reason))}}));
  }
  std::vector<ClientMetric> prompt;
  std::vector<ClientMetric> cached;
  TenantTokens sum;
  for (const auto& [name, tokens] : tenants_) {
    sum.prompt += tokens.prompt;
    sum.cached += tokens.cached;
    if (!names_tenants) continue;
    prompt.push_back(Series(tokens.prompt, {{"tenant", name}}));
    cached.push_back(Series(tokens.cached, {{"tenant", name}}));
  }
  if (!names_tenants) {
    prompt = {Series(sum.prompt)};
    cached = {Series(sum.cached)};
  }
  return {
      Family("vllm:request_success_total", "Replies that ended, by reason.", std::move(endings)),
      Family("kvkeep_refusals_total", "Requests that got 429, by reason.", std::move(refusals)),
      Family("kvkeep_tenant_prompt_tokens_total", "Of completed requests.", std::move(prompt)),
      Family("kvkeep_tenant_cached_tokens_total", "Those that were cached.", std::move(cached)),
      Family("kvkeep_response_cache_hits_total", "Requests answered with another's reply.",
             response_cache_hits_),
  };
}

}  // namespace kvkeep
