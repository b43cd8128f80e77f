#include "server/monitor/tier_metrics.h"

#include <string>
#include <utility>

#include "server/monitor/metric_families.h"

namespace kvkeep {
namespace {

template <typename Value>
prometheus::MetricFamily ByTier(std::span<const TierStats> tiers, const std::string& name,
                                std::string help, Value TierStats::* figure) {
  prometheus::MetricFamily family =
      Family("kvkeep_tier_" + name, std::move(help), std::vector<prometheus::ClientMetric>());
  for (const TierStats& tier : tiers) {
    family.metric.push_back(Series(tier.*figure, {{"tier", tier.name}}));
  }
  return family;
}

}  // namespace

std::vector<prometheus::MetricFamily> CollectTiers(std::span<const TierStats> tiers) {
  if (tiers.empty()) return {};
  return {
      ByTier(tiers, "capacity_bytes", "The size of the tier.", &TierStats::capacity_bytes),
      ByTier(tiers, "bytes", "Blocks stored now.", &TierStats::stored_bytes),
      ByTier(tiers, "pending_blocks", "Blocks that wait to be written.",
             &TierStats::pending_blocks),
      ByTier(tiers, "pending_erasures", "Above 0 while an erasure is not finished.",
             &TierStats::pending_erasures),
      ByTier(tiers, "hits_total", "Blocks read back.", &TierStats::hit_blocks),
      ByTier(tiers, "hit_bytes_total", "The size of those blocks.", &TierStats::hit_bytes),
      ByTier(tiers, "misses_total", "Blocks asked for that were absent, damaged or late.",
             &TierStats::missed_blocks),
      ByTier(tiers, "bypassed_total", "Blocks recomputed because that was quicker than a load.",
             &TierStats::bypassed_blocks),
      ByTier(tiers, "loads_total", "Loads, each of one request's blocks.", &TierStats::loads),
      ByTier(tiers, "load_seconds_total", "The time that they took.", &TierStats::load_seconds),
      ByTier(tiers, "written_bytes_total", "Blocks written.", &TierStats::written_bytes),
      ByTier(tiers, "unwritten_total", "Blocks lost to a fault, or evicted before their turn.",
             &TierStats::unwritten_blocks),
      ByTier(tiers, "declined_total", "Blocks not worth a write to a disk that was full or behind.",
             &TierStats::declined_blocks),
      ByTier(tiers, "evictions_total", "Blocks evicted for room.", &TierStats::evicted_blocks),
      ByTier(tiers, "errors_total", "Failed or late calls, and damaged blocks.",
             &TierStats::errors),
  };
}

}  // namespace kvkeep
