#include "server/api/metrics.h"

#include <fmt/format.h>

#include <chrono>
#include <nlohmann/json.hpp>
#include <numeric>
#include <utility>
#include <vector>

#include "server/generation/response_cache.h"
#include "server/generation/response_store.h"
#include "server/monitor/metric_families.h"
#include "server/monitor/request_metrics.h"
#include "server/monitor/tier_metrics.h"
#include "server/publisher/event_publisher.h"

namespace kvkeep {
namespace {

using prometheus::ClientMetric;
using prometheus::MetricFamily;

// What has a name of vLLM's means what it does there, so that its dashboards and autoscalers work.
std::vector<MetricFamily> CollectScheduling(const EngineStats& stats,
                                            const EngineOptions& options) {
  return {
      Family("vllm:num_requests_running", "Requests in the running batch.", stats.requests_running),
      Family("vllm:num_requests_waiting", "Requests that are queued or preempted.",
             stats.requests_waiting),
      Family("kvkeep_requests_waiting", "The same, by class.",
             {Series(stats.requests_waiting - stats.background_waiting, {{"class", "interactive"}}),
              Series(stats.background_waiting, {{"class", "background"}})}),
      Family("kvkeep_admission_watermark", "The share of KV memory at which background work waits.",
             options.admission.watermark),
      Family("kvkeep_background_paused", "1 while the watermark holds background work back.",
             stats.background_paused ? 1 : 0),
      Family("vllm:num_preemptions_total", "Times that a request gave up its blocks to wait.",
             stats.preemptions),
      Family("kvkeep_swaps_total", "Preempted requests that got blocks back from a tier.",
             stats.swaps),
      Family("vllm:prompt_tokens_total", "Prompt tokens of finished prefills.",
             stats.prefix_cache_queries),
      Family("vllm:generation_tokens_total", "Tokens generated.", stats.generated_tokens),
      Family("kvkeep_computed_tokens_total", "Tokens run through the model, recomputed ones too.",
             stats.computed_tokens),
      Family("kvkeep_recomputed_tokens_total", "Tokens computed again after a preemption.",
             stats.recomputed_tokens),
  };
}

std::vector<ClientMetric> ByDraftPosition(const std::vector<int64_t>& tokens) {
  std::vector<ClientMetric> series;
  series.reserve(tokens.size());
  for (const int64_t count : tokens) {
    series.push_back(Series(count, {{"position", fmt::to_string(series.size())}}));
  }
  return series;
}

// As in vLLM, there are none while drafts are off. Here every token that is drafted is verified.
std::vector<MetricFamily> CollectDrafts(const DraftStats& stats) {
  if (stats.drafted_tokens.empty()) return {};
  const int64_t drafted = std::reduce(stats.drafted_tokens.begin(), stats.drafted_tokens.end());
  return {
      Family("vllm:spec_decode_num_drafts_total", "Drafts, each of one reply in one step.",
             stats.drafts),
      Family("vllm:spec_decode_num_draft_tokens_total", "The tokens of those drafts.", drafted),
      Family("vllm:spec_decode_num_verified_tokens_total", "Draft tokens that the model ran.",
             drafted),
      Family("vllm:spec_decode_num_accepted_tokens_total", "Draft tokens that were right.",
             std::reduce(stats.accepted_tokens.begin(), stats.accepted_tokens.end())),
      Family("vllm:spec_decode_num_verified_tokens_per_pos_total",
             "Draft tokens that the model ran, by their place in a draft.",
             ByDraftPosition(stats.drafted_tokens)),
      Family("vllm:spec_decode_num_accepted_tokens_per_pos_total",
             "Draft tokens that were right, by their place in a draft.",
             ByDraftPosition(stats.accepted_tokens)),
  };
}

std::vector<ClientMetric> ByState(const EngineStats& stats, double unit_bytes) {
  return {Series(stats.free_bytes / unit_bytes, {{"state", "free"}}),
          Series(stats.cached_bytes / unit_bytes, {{"state", "cached"}}),
          Series(stats.held_bytes / unit_bytes, {{"state", "held"}})};
}

std::vector<ClientMetric> ByMissReason(const EngineStats& stats) {
  std::vector<ClientMetric> series;
  series.reserve(stats.missed_tokens.size());
  for (const auto& [reason, tokens] : stats.missed_tokens) {
    series.push_back(Series(tokens, {{"reason", std::string(NameOf(reason))}}));
  }
  return series;
}

// As --kv-cache-dtype would name it.
std::string CacheDtype(const Layout& layout) {
  if (!layout.quantised()) return "auto";
  const KvFormat first = layout.layers().front().shape.format;
  for (const LayerPlacement& layer : layout.layers()) {
    if (layer.shape.format != first) return "fit";
  }
  return KvFormatName(first);
}

std::vector<MetricFamily> CollectPool(const EngineStats& stats, const Engine& engine) {
  const Layout& layout = engine.layout();
  // A model with no attention layer has only blocks of state.
  const int64_t block_bytes = layout.groups().empty() ? layout.StateBytes() : layout.RowBytes();
  const MetricLabels config = {
      {"block_size", fmt::to_string(layout.block_tokens())},
      {"cache_dtype", CacheDtype(layout)},
      {"enable_prefix_caching", engine.options().enable_prefix_caching ? "True" : "False"},
      {"kv_cache_memory_bytes", fmt::to_string(stats.capacity_bytes)},
      {"num_gpu_blocks", fmt::to_string(stats.capacity_bytes / block_bytes)}};
  return {
      Family("vllm:cache_config_info", "The pool's settings.", {Series(1, config)}),
      Family("vllm:kv_cache_usage_perc", "Share of KV memory that requests hold, from 0 to 1.",
             static_cast<double>(stats.held_bytes) / stats.capacity_bytes),
      Family("vllm:prefix_cache_queries_total", "Prompt tokens of finished prefills.",
             stats.prefix_cache_queries),
      Family("vllm:prefix_cache_hits_total", "Prompt tokens found in the cache.",
             stats.prefix_cache_hits),
      Family("kvkeep_missed_tokens_total", "Prompt tokens not found in the cache, by reason.",
             ByMissReason(stats)),
      Family("kvkeep_kv_cache_bytes", "KV memory by state. They add up to the capacity.",
             ByState(stats, 1)),
      Family("kvkeep_kv_cache_blocks", "The same in blocks.", ByState(stats, block_bytes)),
      Family("kvkeep_kv_cache_unfilled_bytes", "Held KV memory that holds no token yet.",
             stats.unfilled_bytes),
      Family("kvkeep_kv_cache_retained_bytes", "Cached or held KV memory that requests retain.",
             stats.retained_bytes),
      Family("kvkeep_kv_cache_checkpoint_bytes",
             "Cached or held KV memory that is checkpoints of recurrent state.",
             stats.checkpoint_bytes),
      Family("kvkeep_recurrent_state_bytes", "One sequence's recurrent state, or one checkpoint.",
             layout.StateBytes()),
  };
}

std::vector<MetricFamily> CollectKvEvents(const KvEventPublisher* publisher) {
  if (publisher == nullptr) return {};
  const KvEventStats stats = publisher->stats();
  return {
      Family("kvkeep_kv_events_blocks", "Blocks that subscribers have been told can hit.",
             stats.blocks),
      Family("kvkeep_kv_events_batches_total", "Batches of KV events published.", stats.batches),
      Family("kvkeep_kv_events_replays_total", "Requests for batches that a subscriber missed.",
             stats.replays),
      Family("kvkeep_kv_events_snapshots_total", "Times that all blocks were published again.",
             stats.snapshots),
      Family("kvkeep_kv_events_overflows_total",
             "Times that all subscribers were dropped because one had stopped reading.",
             stats.overflows),
  };
}

}  // namespace

HttpResponse MetricsResponse(const ServedModel& model, bool names_tenants) {
  const EngineStats stats = model.engine.stats();
  std::vector<MetricFamily> families = {
      Family("kvkeep_response_cache_bytes", "Memory that the response cache holds.",
             model.response_cache != nullptr ? model.response_cache->bytes() : 0),
      Family("kvkeep_stored_responses_bytes", "Memory that stored responses hold.",
             model.response_store != nullptr ? model.response_store->bytes() : 0)};
  for (const std::vector<MetricFamily>& group :
       {CollectScheduling(stats, model.engine.options()), CollectDrafts(stats.drafts),
        CollectPool(stats, model.engine), CollectTiers(stats.tiers),
        CollectKvEvents(model.kv_events), model.metrics.Collect(names_tenants)}) {
    families.insert(families.end(), group.begin(), group.end());
  }
  for (MetricFamily& family : families) {
    for (ClientMetric& series : family.metric) {
      series.label.insert(series.label.begin(), {"model_name", model.name});
    }
  }
  return MetricsText(families);
}

HttpResponse HealthResponse(const ServedModel& model) {
  const std::optional<Instant> since = model.engine.stats().busy_since;
  const Seconds busy = since ? std::chrono::steady_clock::now() - *since : Seconds(0);
  if (busy <= model.max_step_time) return JsonResponse({{"status", "ok"}});
  return ErrorResponse(
      503, fmt::format("The engine has been in one step for {:.1f} seconds.", busy.count()), {},
      "engine_stuck");
}

}  // namespace kvkeep
