#include "tools/replay/hit_report.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

namespace kvkeep {
namespace {

constexpr int kHitReportVersion = 1;

std::string PolicyName(ReplayPolicy policy) {
  return std::string(kReplayPolicyNames[static_cast<size_t>(policy)]);
}

std::string Grouped(int64_t count) { return fmt::to_string(fmt::group_digits(count)); }

std::string TraceSummary(const Trace& trace, const HitRates& rates) {
  std::string text = fmt::format(
      "{} requests, {} input tokens, {} distinct blocks of {} tokens. A cache that never evicts "
      "hits {:.1f}% of the input.",
      Grouped(std::ssize(trace.requests)), Grouped(rates.input_tokens),
      Grouped(static_cast<int64_t>(trace.num_blocks)), trace.block_tokens,
      100 * rates.ShareOf(rates.unlimited_hit_tokens));
  if (trace.skipped_lines == 0) return text;
  return text + fmt::format(" Lines left out for lack of block ids: {}.", trace.skipped_lines);
}

report::Table HitRateTable(const Trace& trace, const HitRates& rates) {
  report::Table table{.header = {"Blocks", "Tokens"}, .note = "Hit tokens over all input tokens."};
  for (const ReplayPolicy policy : rates.policies) {
    table.header.push_back(PolicyName(policy));
    if (policy == ReplayPolicy::kOptimal) table.note += " Optimal knows the future: it is a bound.";
  }
  for (const HitRate& result : rates.results) {
    if (result.policy == rates.policies.front()) {
      table.rows.push_back(
          {Grouped(result.capacity_blocks), Grouped(result.capacity_blocks * trace.block_tokens)});
    }
    table.rows.back().push_back(fmt::format("{:.1f}%", 100 * rates.ShareOf(result.hit_tokens)));
  }
  return table;
}

}  // namespace

std::string HitRatesText(const Trace& trace, const HitRates& rates) {
  return TraceSummary(trace, rates) + "\n\n" + report::RenderText(HitRateTable(trace, rates));
}

Json HitRatesJson(const Trace& trace, const HitRates& rates) {
  auto results = Json::array();
  for (const HitRate& result : rates.results) {
    results.push_back({{"policy", PolicyName(result.policy)},
                       {"capacity_blocks", result.capacity_blocks},
                       {"hit_rate", rates.ShareOf(result.hit_tokens)},
                       {"hit_tokens", result.hit_tokens}});
  }
  return {{"version", kHitReportVersion},
          {"trace",
           {{"requests", trace.requests.size()},
            {"skipped_lines", trace.skipped_lines},
            {"input_tokens", rates.input_tokens},
            {"block_size", trace.block_tokens},
            {"distinct_blocks", trace.num_blocks},
            {"unlimited_hit_rate", rates.ShareOf(rates.unlimited_hit_tokens)}}},
          {"results", results}};
}

void AddHitRates(const Trace& trace, const HitRates& rates, report::Page& page) {
  report::LineChart chart{.title = "Hit rate against capacity",
                          .x = {fmt::format("Capacity, in blocks of {} tokens", trace.block_tokens),
                                report::Spacing::kLog},
                          .y = {"Input tokens that hit, %"}};
  for (const ReplayPolicy policy : rates.policies) {
    report::Series series{.name = PolicyName(policy),
                          .color = static_cast<size_t>(policy),
                          .is_secondary = policy == ReplayPolicy::kOptimal};
    for (const HitRate& result : rates.results) {
      if (result.policy != policy) continue;
      series.points.push_back(
          {static_cast<double>(result.capacity_blocks), 100 * rates.ShareOf(result.hit_tokens)});
    }
    std::ranges::sort(series.points, {}, &report::Point::x);
    chart.series.push_back(series);
  }
  page.AddParagraph(TraceSummary(trace, rates));
  page.AddCharts(std::array{chart});
  page.AddTable(HitRateTable(trace, rates));
}

}  // namespace kvkeep
