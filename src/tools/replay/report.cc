#include "tools/replay/report.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "lib/base/units.h"
#include "lib/json/json.h"
#include "lib/policy/tier_policy.h"
#include "tools/bench/run.h"
#include "tools/report/page.h"
#include "tools/report/text.h"

namespace kvkeep {
namespace {

using report::FormatCount;
using report::FormatNumber;
using report::FormatPercent;
using sim::Deployment;
using sim::Routing;
using sim::Scenario;
using sim::Study;
using sim::TokenCounts;
using Row = std::vector<std::string>;

constexpr int kReplayJsonVersion = 1;

struct NamedTokens {
  std::string name;
  TokenCounts tokens;
};

report::Table BillTable(std::span<const NamedTokens> rows, const Prices& prices) {
  report::Table table{
      .header = {"", "Without a cache", "With it", "Saved on input", "Saved in all"},
      .note = fmt::format("At {} for a million input tokens, {} cached and {} output.",
                          prices.input, prices.cached, prices.output)};
  for (const auto& [name, tokens] : rows) {
    const Bill bill = BillFor(tokens, prices);
    table.rows.push_back({name, FormatNumber(bill.without_cache), FormatNumber(bill.with_cache),
                          FormatPercent(bill.input_saving), FormatPercent(bill.saving)});
  }
  return table;
}

Json BillJson(const Bill& bill) {
  return {{"without_cache", bill.without_cache},
          {"with_cache", bill.with_cache},
          {"input_saving", bill.input_saving},
          {"saving", bill.saving}};
}

std::string PolicyName(ReplayPolicy policy) {
  return std::string(kReplayPolicyNames[static_cast<size_t>(policy)]);
}

std::string TraceSummary(const Trace& trace, const HitRates& rates) {
  std::string text = fmt::format(
      "{} requests, {} input tokens, {} distinct blocks of {} tokens. A cache that never evicts "
      "hits {:.1f}% of the input.",
      FormatCount(std::ssize(trace.requests)), FormatCount(rates.input_tokens),
      FormatCount(static_cast<int64_t>(trace.num_blocks)), trace.block_tokens,
      100 * rates.ShareOf(rates.unlimited_hit_tokens));
  if (trace.skipped_lines == 0) return text;
  return text + fmt::format(" Lines left out for lack of block ids: {}.", trace.skipped_lines);
}

bool HasTiers(const HitRates& rates) {
  return std::ranges::any_of(rates.results, [](const HitRate& result) {
    return result.capacity_blocks.total() > result.capacity_blocks.pool;
  });
}

Row CountCells(const ByTier& counts) {
  return {FormatCount(counts.pool), FormatCount(counts.ram), FormatCount(counts.disk)};
}

std::string LabelOf(const HitRate& result) {
  const ByTier& blocks = result.capacity_blocks;
  const Row cells = CountCells(blocks);
  const std::string sizes = blocks.total() > blocks.pool
                                ? fmt::format("{} + {} + {}", cells[0], cells[1], cells[2])
                                : cells[0];
  return fmt::format("{} blocks, {}", sizes, PolicyName(result.policy));
}

// A row for each capacity, and a column for each policy.
report::Table ShareTable(const ReplayReport& replay, std::string note,
                         const std::function<double(const HitRate&)>& share_of) {
  const HitRates& rates = replay.rates;
  const bool has_tiers = HasTiers(rates);
  report::Table table{
      .header = has_tiers ? Row{"Pool, blocks", "RAM", "Disk"} : Row{"Blocks", "Tokens"},
      .note = std::move(note)};
  for (const ReplayPolicy policy : rates.policies) table.header.push_back(PolicyName(policy));
  for (const HitRate& result : rates.results) {
    const ByTier& blocks = result.capacity_blocks;
    if (result.policy == rates.policies.front()) {
      table.rows.push_back(has_tiers ? CountCells(blocks)
                                     : Row{FormatCount(blocks.pool),
                                           FormatCount(blocks.pool * replay.trace.block_tokens)});
    }
    table.rows.back().push_back(FormatPercent(share_of(result)));
  }
  return table;
}

report::Table HitRateTable(const ReplayReport& replay) {
  std::string note = "Hit tokens over all input tokens.";
  if (std::ranges::count(replay.rates.policies, ReplayPolicy::kOptimal) > 0) {
    note += HasTiers(replay.rates)
                ? " Optimal knows the future, and has all tiers as one cache: it is a bound."
                : " Optimal knows the future: it is a bound.";
  }
  return ShareTable(replay, note,
                    [&](const HitRate& result) { return replay.rates.ShareOf(result.hit_tokens); });
}

report::Table ComputeTable(const ReplayReport& replay) {
  return ShareTable(replay,
                    replay.is_cost_of_model
                        ? "By the model's arithmetic for each token, which grows with its depth."
                        : fmt::format("A token at a depth of {} is taken to cost twice the first.",
                                      FormatCount(kDoublingDepthTokens)),
                    &HitRate::compute_saved);
}

// Nothing if a block's bytes are not known.
std::optional<int64_t> WrittenBytes(const ReplayReport& replay, const HitRate& result) {
  if (replay.block_bytes == 0) return std::nullopt;
  return std::min(result.written_blocks, INT64_MAX / replay.block_bytes) * replay.block_bytes;
}

report::Table TierTable(const ReplayReport& replay) {
  report::Table table{.header = {"", "Hits in the pool", "RAM", "Disk", "Blocks written to disk"}};
  if (replay.block_bytes > 0) table.header.emplace_back("Bytes");
  for (const HitRate& result : replay.rates.results) {
    if (result.policy == ReplayPolicy::kOptimal) continue;
    Row& row = table.rows.emplace_back(1, LabelOf(result));
    const ByTier& hits = result.tier_hit_tokens;
    for (const int64_t tokens : {hits.pool, hits.ram, hits.disk}) {
      row.push_back(FormatPercent(replay.rates.ShareOf(tokens)));
    }
    row.push_back(FormatCount(result.written_blocks));
    if (const auto bytes = WrittenBytes(replay, result)) row.push_back(FormatByteSize(*bytes));
  }
  return table;
}

Json HitRateJson(const ReplayReport& replay, const HitRate& result) {
  const auto by_tier = [&](Json value) {
    return result.policy == ReplayPolicy::kOptimal ? Json() : std::move(value);
  };
  const ByTier& hits = result.tier_hit_tokens;
  return {{"policy", PolicyName(result.policy)},
          {"capacity_blocks", result.capacity_blocks.pool},
          {"ram_blocks", result.capacity_blocks.ram},
          {"disk_blocks", result.capacity_blocks.disk},
          {"hit_rate", replay.rates.ShareOf(result.hit_tokens)},
          {"hit_tokens", result.hit_tokens},
          {"hit_tokens_by_tier",
           by_tier({{"pool", hits.pool}, {"ram", hits.ram}, {"disk", hits.disk}})},
          {"compute_saved", result.compute_saved},
          {"disk_written_blocks", by_tier(result.written_blocks)},
          {"disk_written_bytes", by_tier(OrNull(WrittenBytes(replay, result)))}};
}

Json HitRatesJson(const ReplayReport& replay) {
  const Trace& trace = replay.trace;
  const HitRates& rates = replay.rates;
  auto results = Json::array();
  for (const HitRate& result : rates.results) results.push_back(HitRateJson(replay, result));
  return {{"version", kReplayJsonVersion},
          {"trace",
           {{"requests", trace.requests.size()},
            {"skipped_lines", trace.skipped_lines},
            {"input_tokens", rates.input_tokens},
            {"block_size", trace.block_tokens},
            {"block_bytes", replay.block_bytes > 0 ? Json(replay.block_bytes) : Json()},
            {"distinct_blocks", trace.num_blocks},
            {"unlimited_hit_rate", rates.ShareOf(rates.unlimited_hit_tokens)}}},
          {"results", results}};
}

report::LineChart HitRateChart(const Trace& trace, const HitRates& rates) {
  report::LineChart chart{
      .title = "Hit rate against capacity",
      .x = {fmt::format("Capacity{}, in blocks of {} tokens",
                        HasTiers(rates) ? " of all tiers" : "", trace.block_tokens),
            report::Spacing::kLog},
      .y = {"Input tokens that hit, %"}};
  for (const ReplayPolicy policy : rates.policies) {
    report::Series series{.name = PolicyName(policy),
                          .color = static_cast<size_t>(policy),
                          .is_secondary = policy == ReplayPolicy::kOptimal};
    for (const HitRate& result : rates.results) {
      if (result.policy != policy) continue;
      series.points.push_back({static_cast<double>(result.capacity_blocks.total()),
                               100 * rates.ShareOf(result.hit_tokens)});
    }
    std::ranges::sort(series.points, {}, &report::Point::x);
    chart.series.push_back(series);
  }
  return chart;
}

struct RuleName {
  const char* id;
  const char* label;
};

RuleName NameOf(CheckpointRule rule) {
  if (rule == CheckpointRule::kEveryBlock) return {"every_block", "At every block"};
  if (rule == CheckpointRule::kRequestEnd) return {"request_end", "At each request's end"};
  return {"default", "Where kvkeep takes them"};
}

report::Table CheckpointTable(const HitRates& rates, const CheckpointRates& checkpoints) {
  const sim::Pool& pool = checkpoints.pool;
  report::Table table{
      .header = {"Checkpoints"},
      .note =
          fmt::format("Hit tokens over all input tokens, in a pool of {}. A checkpoint takes {}.",
                      FormatByteSize(pool.card_bytes * pool.cards),
                      FormatByteSize(pool.layout.StateBytes() * pool.cards))};
  if (checkpoints.too_long > 0) {
    table.note += fmt::format(" Too long for the model or the pool, and so misses: {}.",
                              FormatCount(checkpoints.too_long, "request"));
  }
  for (const ReplayPolicy policy : rates.policies) table.header.push_back(PolicyName(policy));
  for (const CheckpointRate& result : checkpoints.results) {
    if (result.policy == rates.policies.front())
      table.rows.emplace_back(1, NameOf(result.rule).label);
    table.rows.back().push_back(FormatPercent(rates.ShareOf(result.hit_tokens)));
  }
  return table;
}

void AddCheckpointsJson(const HitRates& rates, const CheckpointRates& checkpoints, Json& json) {
  const sim::Pool& pool = checkpoints.pool;
  for (const CheckpointRate& result : checkpoints.results) {
    json["results"].push_back({{"checkpoints", NameOf(result.rule).id},
                               {"policy", PolicyName(result.policy)},
                               {"hit_rate", rates.ShareOf(result.hit_tokens)},
                               {"hit_tokens", result.hit_tokens}});
  }
  json["pool"] = {{"kv_cache_bytes", pool.card_bytes * pool.cards},
                  {"checkpoint_bytes", pool.layout.StateBytes() * pool.cards},
                  {"block_size", pool.layout.block_tokens()},
                  {"too_long_requests", checkpoints.too_long}};
}

report::BarChart CheckpointChart(const HitRates& rates, const CheckpointRates& checkpoints) {
  report::BarChart chart{.title = "Input tokens that hit, %"};
  for (const ReplayPolicy policy : rates.policies) chart.categories.push_back(PolicyName(policy));
  for (const CheckpointRate& result : checkpoints.results) {
    if (result.policy == rates.policies.front()) {
      chart.series.push_back({.name = NameOf(result.rule).label, .color = chart.series.size()});
    }
    chart.series.back().values.emplace_back(100 * rates.ShareOf(result.hit_tokens));
  }
  return chart;
}

double CachedShare(const TokenCounts& tokens) {
  return static_cast<double>(tokens.cached) / std::max<double>(tokens.input, 1);
}

std::string NameOf(const Study& study, const Scenario& scenario) {
  const char* routing = scenario.routing == Routing::kRandom ? "Random" : "Prefix-aware";
  return std::string(study.deployment.replicas == 1 ? "One replica" : routing) +
         (scenario.shared_bytes > 0 ? ", shared tier" : "");
}

// A refused request waits for ever, so a percentile may be infinite.
Row WaitCells(std::string name, const std::vector<double>& seconds) {
  const bench::Percentiles waits = bench::PercentilesOf(seconds);
  Row row = {std::move(name)};
  for (const double wait : {*waits.p50, *waits.p95, *waits.p99}) {
    row.push_back(std::isfinite(wait) ? FormatNumber(1000 * wait) : "refused");
  }
  return row;
}

report::Table DeploymentTable(const Study& study) {
  const Deployment& deployment = study.deployment;
  std::string memory = FormatByteSize(deployment.pool_bytes) + " for KV";
  if (deployment.ram_bytes > 0) memory += ", " + FormatByteSize(deployment.ram_bytes) + " of RAM";
  if (deployment.disk_bytes > 0)
    memory += ", " + FormatByteSize(deployment.disk_bytes) + " of disk";
  report::Table table{
      .rows = {{"Replicas", fmt::format("{}, with {}{}", deployment.replicas, memory,
                                        deployment.replicas > 1 ? " each" : "")},
               {"Scheduler",
                fmt::format("{} sequences, {} tokens a step, blocks of {}", deployment.max_num_seqs,
                            deployment.step_tokens, deployment.layout.block_tokens())},
               {"Step times", deployment.cost_is_measured
                                  ? "fitted to --speed"
                                  : "estimated from the card's peak rates; --speed is surer"}},
      .is_numeric = false};
  if (const int64_t bytes = study.scenarios.back().shared_bytes; bytes > 0) {
    table.rows.push_back(
        {"Shared tier", FormatByteSize(bytes) + (study.shared_is_example ? " (example)" : "")});
  }
  if (const int64_t count = study.scenarios.front().run.too_long; count > 0) {
    table.rows.push_back({"Left out", fmt::format("{} of the requests, as longer than the model's "
                                                  "context of {}, cached or not",
                                                  count, deployment.max_context)});
  }
  return table;
}

report::Table WaitTable(const Study& study) {
  report::Table table{
      .header = {"", "p50 TTFT, ms", "p95", "p99", "Hit rate", "Preemptions", "Refused"}};
  if (study.ttft_target) {
    table.header.emplace_back("Smallest memory");
    table.note = fmt::format(
        "The smallest memory is for KV on each replica, for a p95 within {} ms. With \"none\", "
        "compute is what is short.",
        FormatNumber(1000 * study.ttft_target->count()));
  }
  for (const Scenario& scenario : study.scenarios) {
    const sim::Run& run = scenario.run;
    Row& row = table.rows.emplace_back(WaitCells(NameOf(study, scenario), run.ttft_seconds));
    row.insert(row.end(), {fmt::format("{:.4f}", CachedShare(run.tokens)),
                           std::to_string(run.preemptions), std::to_string(run.refused)});
    if (study.ttft_target) {
      row.push_back(scenario.smallest_pool_bytes ? FormatByteSize(*scenario.smallest_pool_bytes)
                                                 : "none");
    }
  }
  if (!study.recorded_ttft_seconds.empty()) {
    table.rows.push_back(WaitCells("Measured, in the log", study.recorded_ttft_seconds));
    table.rows.back().resize(table.header.size());
  }
  return table;
}

Json WaitsJson(const std::vector<double>& seconds) {
  if (seconds.empty()) return nullptr;
  const bench::Percentiles waits = bench::PercentilesOf(seconds);
  const auto ms = [](double wait) { return std::isfinite(wait) ? Json(1000 * wait) : Json(); };
  return {{"p50", ms(*waits.p50)}, {"p95", ms(*waits.p95)}, {"p99", ms(*waits.p99)}};
}

Json ScenarioJson(const Scenario& scenario, const std::optional<Prices>& prices) {
  const sim::Run& run = scenario.run;
  return {{"routing", scenario.routing == Routing::kRandom ? "random" : "prefix_aware"},
          {"shared_cache_bytes", scenario.shared_bytes},
          {"ttft_ms", WaitsJson(run.ttft_seconds)},
          {"hit_rate", CachedShare(run.tokens)},
          {"preemptions", run.preemptions},
          {"refused_requests", run.refused},
          {"smallest_kv_cache_bytes", OrNull(scenario.smallest_pool_bytes)},
          {"cost", prices ? BillJson(BillFor(run.tokens, *prices)) : Json()}};
}

Json StudyJson(const Study& study, const std::optional<Prices>& prices) {
  const Deployment& deployment = study.deployment;
  Json results = Json::array();
  for (const Scenario& each : study.scenarios) results.push_back(ScenarioJson(each, prices));
  return {{"simulated", true},
          {"step_times", deployment.cost_is_measured ? "fitted" : "estimated"},
          {"replicas", deployment.replicas},
          {"kv_cache_bytes", deployment.pool_bytes},
          {"ram_cache_bytes", deployment.ram_bytes},
          {"disk_cache_bytes", deployment.disk_bytes},
          {"block_size", deployment.layout.block_tokens()},
          {"too_long_requests", study.scenarios.front().run.too_long},
          {"ttft_target_ms", study.ttft_target ? Json(1000 * study.ttft_target->count()) : Json()},
          {"measured_ttft_ms", WaitsJson(study.recorded_ttft_seconds)},
          {"results", results}};
}

// For each of the hit rates, in order.
std::vector<NamedTokens> TokensByResult(const ReplayReport& replay) {
  int64_t output_tokens = 0;
  for (const TraceRequest& request : replay.trace.requests) output_tokens += request.output_tokens;
  std::vector<NamedTokens> rows;
  rows.reserve(replay.rates.results.size());
  for (const HitRate& result : replay.rates.results) {
    rows.push_back(
        {LabelOf(result), {replay.rates.input_tokens, result.hit_tokens, output_tokens}});
  }
  if (!replay.checkpoints) return rows;
  for (const CheckpointRate& result : replay.checkpoints->results) {
    rows.push_back({fmt::format("{}, {}", NameOf(result.rule).label, PolicyName(result.policy)),
                    {replay.rates.input_tokens, result.hit_tokens, output_tokens}});
  }
  return rows;
}

report::Table FirstTable(const ReplayReport& replay) {
  return replay.checkpoints ? CheckpointTable(replay.rates, *replay.checkpoints)
                            : HitRateTable(replay);
}

// Those after the hit rates. Whatever comes from a simulation says so in its title.
std::vector<report::TitledTable> FurtherTables(const ReplayReport& replay) {
  std::vector<report::TitledTable> tables;
  if (!replay.checkpoints) tables.push_back({"Prefill compute saved", ComputeTable(replay)});
  if (report::Table tiers = TierTable(replay); HasTiers(replay.rates) && !tiers.rows.empty()) {
    tables.push_back({"By tier", std::move(tiers)});
  }
  const std::optional<Prices>& prices = replay.prices;
  if (prices) tables.push_back({"Cost", BillTable(TokensByResult(replay), *prices)});
  if (!replay.study) return tables;
  const Study& study = *replay.study;
  tables.push_back({"Simulated deployment", DeploymentTable(study)});
  tables.push_back({"Simulated serving", WaitTable(study)});
  if (!prices) return tables;
  std::vector<NamedTokens> rows;
  rows.reserve(study.scenarios.size());
  for (const Scenario& scenario : study.scenarios) {
    rows.push_back({NameOf(study, scenario), scenario.run.tokens});
  }
  tables.push_back({"Simulated cost, of the requests that were served", BillTable(rows, *prices)});
  return tables;
}

}  // namespace

Bill BillFor(const TokenCounts& tokens, const Prices& prices) {
  const auto cost = [](int64_t count, double price) {
    return static_cast<double>(count) * price / 1e6;
  };
  const double input = cost(tokens.input, prices.input);
  const double all = input + cost(tokens.output, prices.output);
  const double saved = cost(tokens.cached, prices.input - prices.cached);
  return {.without_cache = all,
          .with_cache = all - saved,
          .input_saving = input > 0 ? saved / input : 0,
          .saving = all > 0 ? saved / all : 0};
}

std::string ReplayReport::Text() const {
  return TraceSummary(trace, rates) + "\n\n" + report::RenderText(FirstTable(*this)) +
         report::RenderText(FurtherTables(*this));
}

std::string ReplayReport::JsonText() const {
  Json json = HitRatesJson(*this);
  if (checkpoints) AddCheckpointsJson(rates, *checkpoints, json);
  if (prices) {
    for (size_t index = 0; const NamedTokens& row : TokensByResult(*this)) {
      json["results"][index++]["cost"] = BillJson(BillFor(row.tokens, *prices));
    }
  }
  if (study) json["simulation"] = StudyJson(*study, prices);
  return ToIndentedText(json);
}

std::string ReplayReport::Html(std::string_view title) const {
  report::Page page(title);
  page.AddParagraph(TraceSummary(trace, rates));
  if (checkpoints) {
    page.AddCharts(std::array{CheckpointChart(rates, *checkpoints)});
  } else {
    page.AddCharts(std::array{HitRateChart(trace, rates)});
  }
  page.AddTable(FirstTable(*this));
  page.AddTables(FurtherTables(*this));
  return page.Render();
}

}  // namespace kvkeep
