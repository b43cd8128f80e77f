#include "tools/replay/simulation/study_report.h"

#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>
#include <string>

#include "lib/base/units.h"
#include "tools/bench/statistics.h"
#include "tools/report/text.h"

namespace kvkeep::sim {
namespace {

using Row = std::vector<std::string>;

double HitRate(const TokenCounts& tokens) {
  return static_cast<double>(tokens.cached) / std::max<double>(tokens.input, 1);
}

std::string NameOf(const Study& study, const Scenario& scenario) {
  const char* routing = scenario.routing == Routing::kRandom ? "Random" : "Prefix-aware";
  return std::string(study.deployment.replicas == 1 ? "One replica" : routing) +
         (scenario.shared_bytes > 0 ? ", shared tier" : "");
}

Row WaitCells(std::string name, const std::vector<double>& seconds) {
  const bench::Percentiles waits = bench::PercentilesOf(seconds);
  Row row = {std::move(name)};
  for (const double wait : {*waits.p50, *waits.p95, *waits.p99}) {
    row.push_back(std::isfinite(wait) ? report::FormatNumber(1000 * wait) : "refused");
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
        report::FormatNumber(1000 * study.ttft_target->count()));
  }
  for (const Scenario& scenario : study.scenarios) {
    const Run& run = scenario.run;
    Row& row = table.rows.emplace_back(WaitCells(NameOf(study, scenario), run.ttft_seconds));
    row.insert(row.end(), {fmt::format("{:.4f}", HitRate(run.tokens)),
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
  const Run& run = scenario.run;
  return {{"routing", scenario.routing == Routing::kRandom ? "random" : "prefix_aware"},
          {"shared_cache_bytes", scenario.shared_bytes},
          {"ttft_ms", WaitsJson(run.ttft_seconds)},
          {"hit_rate", HitRate(run.tokens)},
          {"preemptions", run.preemptions},
          {"refused_requests", run.refused},
          {"smallest_kv_cache_bytes", OrNull(scenario.smallest_pool_bytes)},
          {"cost", prices ? ToJson(BillFor(run.tokens, *prices)) : Json()}};
}

}  // namespace

std::vector<report::TitledTable> TablesOf(const Study& study, const std::optional<Prices>& prices) {
  std::vector<report::TitledTable> tables = {{"Simulated deployment", DeploymentTable(study)},
                                             {"Simulated serving", WaitTable(study)}};
  if (!prices) return tables;
  std::vector<NamedTokens> rows;
  rows.reserve(study.scenarios.size());
  for (const Scenario& scenario : study.scenarios) {
    rows.push_back({NameOf(study, scenario), scenario.run.tokens});
  }
  tables.push_back({"Simulated cost, of the requests that were served", BillTable(rows, *prices)});
  return tables;
}

Json ToJson(const Study& study, const std::optional<Prices>& prices) {
  const Deployment& deployment = study.deployment;
  Json results = Json::array();
  for (const Scenario& scenario : study.scenarios)
    results.push_back(ScenarioJson(scenario, prices));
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

}  // namespace kvkeep::sim
