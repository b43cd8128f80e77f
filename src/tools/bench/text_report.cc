// The words and tables of a run, which its page has too.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "tools/bench/report.h"
#include "tools/bench/sweep.h"
#include "tools/report/text.h"

namespace kvkeep::bench {
namespace {

using report::FormatNumber;
using report::Table;
using Row = std::vector<std::string>;

std::string Measured(std::optional<double> value) { return value ? FormatNumber(*value) : "-"; }

// For what the server counts. Where no request succeeded, it had no occasion to.
std::string Missing(const Summary& summary) { return summary.succeeded > 0 ? "not reported" : "-"; }

std::string Reported(const Summary& summary, std::optional<double> value) {
  return value ? FormatNumber(*value) : Missing(summary);
}

std::string Share(const Summary& summary, std::optional<double> share) {
  return share ? report::FormatPercent(*share) : Missing(summary);
}

std::string WorkingSetName(const Run& run) {
  return run.workload.kind == WorkloadKind::kChat ? "users" : "documents";
}

// Such a wait is part of TTFT, but need not be the server's doing.
std::optional<std::string> DescribeLateSends(const Run& run) {
  constexpr double kLateMs = 50;
  int64_t count = 0;
  double longest_ms = 0;
  for (const Step& step : run.steps) {
    for (const Sample& sample : step.samples) {
      if (sample.sent_ms > kLateMs) ++count;
      longest_ms = std::max(longest_ms, sample.sent_ms);
    }
  }
  if (count == 0) return std::nullopt;
  return fmt::format("TTFT includes waits of up to {} ms to send {} of the requests",
                     FormatNumber(longest_ms), count);
}

Table SettingsTable(const Run& run) {
  Table table = {.is_numeric = false};
  table.rows = {{"Server", fmt::format("{}/{}completions, model {}", run.url,
                                       run.uses_completions ? "" : "chat/", run.model)},
                {"Workload", DescribeWorkload(run)},
                {"Load", DescribeLoad(run)},
                {"Started", fmt::format("{}, seed {}", run.started_at, run.workload.seed)}};
  if (!run.ignore_eos) table.rows.push_back({"Note", "no ignore_eos, so replies may end early"});
  if (const auto late = DescribeLateSends(run)) table.rows.push_back({"Note", *late});
  if (run.was_interrupted) {
    table.rows.push_back({"Note", "interrupted; requests that had not ended are left out"});
  }
  if (run.sweep != SweepKind::kNone) table.rows.push_back({"Cliff", DescribeCliff(run)});
  return table;
}

Table LatencyTable(const Summary& summary) {
  const auto row = [](const char* name, const Percentiles& of) {
    return Row{name, Measured(of.p50), Measured(of.p95), Measured(of.p99), FormatNumber(of.count)};
  };
  return {.header = {"ms", "p50", "p95", "p99", "samples"},
          .rows = {row("Cold TTFT", summary.ttft_ms.cold), row("Warm TTFT", summary.ttft_ms.warm),
                   row("Cold token gap", summary.token_gap_ms.cold),
                   row("Warm token gap", summary.token_gap_ms.warm)}};
}

Table TotalsTable(const Summary& summary) {
  const auto tokens = [&](std::optional<int64_t> total, std::optional<double> per_s) {
    if (!total || summary.succeeded == 0) return Missing(summary);
    return fmt::format("{} a request, {} a second",
                       FormatNumber(static_cast<double>(*total) / summary.succeeded),
                       Measured(per_s));
  };
  std::string cached = Share(summary, summary.cached_share);
  if (summary.cached_share) cached += " of prompt tokens";
  if (summary.warm_cached_share) {
    cached += fmt::format(", {} in warm requests", Share(summary, summary.warm_cached_share));
  }
  return {
      .rows = {{"Requests",
                fmt::format("{} succeeded and {} failed in {} s, {} a second", summary.succeeded,
                            summary.failed, FormatNumber(summary.duration_s),
                            FormatNumber(summary.requests_per_s))},
               {"Prompt tokens", tokens(summary.usage.prompt_tokens, summary.prompt_tokens_per_s)},
               {"Output tokens", tokens(summary.usage.output_tokens, summary.output_tokens_per_s)},
               {"Cached", cached}},
      .is_numeric = false};
}

Table FailureTable(const Run& run) {
  Table table = {.header = {"Failure", "count", "first message"}, .is_numeric = false};
  for (const Step& step : run.steps) {
    const std::string where = run.sweep == SweepKind::kNone
                                  ? ""
                                  : fmt::format(" at {}", SweptValue(run.sweep, step.load));
    for (const FailureCount& failure : step.summary.failures) {
      table.rows.push_back({failure.cause + where, FormatNumber(failure.count), failure.message});
    }
  }
  return table;
}

Table BriefTable(std::string first_column) {
  return {.header = {std::move(first_column), "cold TTFT", "warm TTFT", "token gap", "req/s",
                     "out tok/s", "cached", "failed"},
          .note = "Times are p50 / p95 / p99 in ms, and then the number of samples."};
}

Row BriefRow(std::string name, const Summary& summary) {
  const auto cell = [](const Percentiles& of) {
    if (of.count == 0) return std::string("- (0)");
    return fmt::format("{} / {} / {} ({})", Measured(of.p50), Measured(of.p95), Measured(of.p99),
                       FormatNumber(of.count));
  };
  return {std::move(name),
          cell(summary.ttft_ms.cold),
          cell(summary.ttft_ms.warm),
          cell(summary.token_gap_ms.all),
          FormatNumber(summary.requests_per_s),
          Reported(summary, summary.output_tokens_per_s),
          Share(summary, summary.cached_share),
          FormatNumber(summary.failed)};
}

Table SweepTable(const Run& run) {
  Table table = BriefTable(SweptName(run));
  for (const Step& step : run.steps) {
    table.rows.push_back(BriefRow(fmt::to_string(SweptValue(run.sweep, step.load)), step.summary));
  }
  return table;
}

}  // namespace

std::string SweptName(const Run& run) {
  if (run.sweep == SweepKind::kWorkingSet) return WorkingSetName(run);
  return run.sweep == SweepKind::kRate ? "arrivals a second" : "concurrency";
}

std::string DescribeLoad(const Run& run) {
  const Load& load = run.steps.front().load;
  std::vector<std::string> parts;
  if (run.sweep == SweepKind::kNone) {
    parts.push_back(fmt::format("{} request{}", load.requests, load.requests == 1 ? "" : "s"));
  } else if (run.sweep != SweepKind::kWorkingSet) {
    parts.push_back("a sweep over " + SweptName(run));
  }
  if (run.workload.kind == WorkloadKind::kChat || run.workload.kind == WorkloadKind::kRag) {
    const int32_t most = run.steps.back().load.working_set;
    parts.push_back(fmt::format("{}{} {}", load.working_set,
                                most == load.working_set ? "" : fmt::format(" to {}", most),
                                WorkingSetName(run)));
    if (most == 1) parts.back().pop_back();  // The plural's s.
  }
  if (load.rate > 0 && run.sweep != SweepKind::kRate) {
    parts.push_back(fmt::format("{} arrivals a second", load.rate));
  }
  if (run.sweep != SweepKind::kConcurrency &&
      (load.rate == 0 || load.concurrency < kMaxConcurrency)) {
    parts.push_back(
        fmt::format("concurrency {}{}", load.rate > 0 ? "up to " : "", load.concurrency));
  }
  return fmt::format("{}", fmt::join(parts, ", "));
}

std::string DescribeWorkload(const Run& run) {
  const WorkloadSettings& workload = run.workload;
  return fmt::format(
      "{}{}: about {} prefix and {} question tokens, {} output tokens",
      kWorkloadNames[static_cast<size_t>(workload.kind)],
      workload.kind == WorkloadKind::kChat ? fmt::format(" of {} turns", workload.turns) : "",
      workload.prefix_tokens, workload.question_tokens, workload.output_tokens);
}

std::string DescribeCliff(const Run& run) {
  if (!run.cliff) {
    return fmt::format("none found ({}: {} to {})", SweptName(run),
                       SweptValue(run.sweep, run.steps.front().load),
                       SweptValue(run.sweep, run.steps.back().load));
  }
  std::vector<std::string> sides;
  for (const Step& step : run.steps) {
    const double value = SweptValue(run.sweep, step.load);
    if (value != run.cliff->before && value != run.cliff->after) continue;
    const std::optional<double> p95 = WatchedTtft(run, step).p95;
    sides.push_back(
        (p95 ? FormatNumber(*p95) + " ms" : "none") +
        (step.summary.failed > 0 ? fmt::format(" with {} failed", step.summary.failed) : ""));
  }
  return fmt::format("between {} and {} ({}), where {} p95 TTFT goes from {}", run.cliff->before,
                     run.cliff->after, SweptName(run),
                     run.workload.kind == WorkloadKind::kUnique ? "cold" : "warm",
                     fmt::join(sides, " to "));
}

Table ComparisonTable(std::span<const Run* const> runs) {
  Table table = BriefTable("run");
  for (const Run* run : runs)
    table.rows.push_back(BriefRow(run->label, run->steps.front().summary));
  return table;
}

std::vector<Table> RunTables(const Run& run) {
  std::vector<Table> tables = {SettingsTable(run)};
  if (run.sweep == SweepKind::kNone) {
    tables.push_back(LatencyTable(run.steps.front().summary));
    tables.push_back(TotalsTable(run.steps.front().summary));
  } else {
    tables.push_back(SweepTable(run));
  }
  if (Table failures = FailureTable(run); !failures.rows.empty()) {
    tables.push_back(std::move(failures));
  }
  return tables;
}

void NumberRepeatedLabels(std::span<Run> runs) {
  std::map<std::string, int> counts;
  for (Run& run : runs) {
    const int count = ++counts[run.label];
    if (count > 1) run.label += fmt::format(" ({})", count);
  }
}

std::string RenderText(std::span<const Run> runs) {
  std::vector<std::string> blocks;
  std::vector<const Run*> single_steps;
  for (const Run& run : runs) {
    blocks.push_back(fmt::format("== {}\n", report::Printable(run.label)));
    for (const Table& table : RunTables(run)) blocks.push_back(RenderText(table));
    if (run.sweep == SweepKind::kNone) single_steps.push_back(&run);
  }
  if (single_steps.size() > 1) {
    blocks.emplace_back("== Side by side\n");
    blocks.push_back(RenderText(ComparisonTable(single_steps)));
  }
  return fmt::format("{}", fmt::join(blocks, "\n"));
}

}  // namespace kvkeep::bench
