// The page of `kvkeep bench --html`.
#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <map>

#include "tools/bench/report.h"
#include "tools/report/page.h"

namespace kvkeep::bench {
namespace {

using report::BarChart;
using report::LineChart;
using report::Page;
using report::Point;
using report::Spacing;
using Runs = std::vector<const Run*>;
using Figure = std::function<std::optional<double>(const Summary&)>;

constexpr size_t kMaxPoints = 400;  // In a series, so that a long run makes no huge page.

// Of each stretch of neighbours it keeps the highest, since the slow requests are the news.
std::vector<Point> Thin(const std::vector<Point>& points) {
  const size_t stride = (points.size() + kMaxPoints - 1) / kMaxPoints;
  std::vector<Point> kept;
  for (size_t i = 0; i < points.size(); i += stride) {
    const auto stretch = std::span(points).subspan(i, std::min(stride, points.size() - i));
    kept.push_back(std::ranges::max(stretch, {}, &Point::y));
  }
  return kept;
}

// Seconds into the run, and TTFT.
std::vector<Point> Timeline(const Run& run, bool is_warm) {
  std::vector<Point> points;
  for (const Sample& sample : run.steps.front().samples) {
    if (sample.failure || !sample.ttft_ms || sample.is_warm != is_warm) continue;
    points.push_back({sample.due_ms / 1000, *sample.ttft_ms});
  }
  return points;
}

// TTFT, and the percentage of requests that took no longer, as a staircase.
std::vector<Point> Distribution(std::vector<Point> timeline) {
  std::ranges::sort(timeline, {}, &Point::y);
  for (size_t i = 0; i < timeline.size(); ++i) {
    timeline[i] = {timeline[i].y, 100.0 * (i + 1.0) / timeline.size()};
  }
  std::vector<Point> stairs;
  for (const Point& point : Thin(timeline)) {
    stairs.push_back({point.x, stairs.empty() ? 0 : stairs.back().y});
    stairs.push_back(point);
  }
  return stairs;
}

class HtmlReport {
 public:
  explicit HtmlReport(std::span<const Run> runs) : runs_(runs) {}

  std::string Render() && {
    page_.AddParagraph(
        "TTFT is the time from when a request was due to its first token. A request is warm if an "
        "earlier one with its prefix had already had a token, and cold otherwise.");
    Runs single_steps;
    std::map<std::string, Runs> sweeps;
    for (const Run& run : runs_) {
      (run.sweep == SweepKind::kNone ? single_steps : sweeps[SweptName(run)]).push_back(&run);
    }
    if (!single_steps.empty()) AddSingleSteps(single_steps);
    for (const auto& [name, runs] : sweeps) AddSweeps(name, runs);
    for (const Run& run : runs_) {
      page_.AddHeading("Run: " + run.label);
      for (const report::Table& table : RunTables(run)) page_.AddTable(table);
    }
    return page_.Render();
  }

 private:
  // A run has one colour in every chart.
  size_t Color(const Run* run) const { return run - runs_.data(); }

  void AddLoads(const Runs& runs) {
    std::map<std::string, std::string> labels_by_load;
    for (const Run* run : runs) {
      std::string& labels = labels_by_load[DescribeWorkload(*run) + "; " + DescribeLoad(*run)];
      labels += (labels.empty() ? "" : ", ") + run->label;
    }
    for (const auto& [load, labels] : labels_by_load) {
      const std::string subject =
          labels_by_load.size() == 1 ? "Workload" : labels + " ran workload";
      page_.AddParagraph(fmt::format("{} {}.", subject, load));
    }
  }

  // Cold and warm get one scale, so that their bars can be compared.
  BarChart PercentileChart(std::string title, const Runs& runs, Latencies Summary::* latencies,
                           Percentiles Latencies::* which) const {
    BarChart chart = {std::move(title), {"p50", "p95", "p99"}};
    for (const Run* run : runs) {
      const Latencies& all = run->steps.front().summary.*latencies;
      const Percentiles& of = all.*which;
      chart.full_scale =
          std::max({chart.full_scale, all.cold.p99.value_or(0), all.warm.p99.value_or(0)});
      chart.series.push_back(
          {fmt::format("{} (n = {})", run->label, of.count), Color(run), {of.p50, of.p95, of.p99}});
    }
    return chart;
  }

  void AddSingleSteps(const Runs& runs) {
    page_.AddHeading("Latency");
    AddLoads(runs);
    page_.AddTable(ComparisonTable(runs));
    page_.AddCharts(std::vector{
        PercentileChart("Cold TTFT, ms", runs, &Summary::ttft_ms, &Latencies::cold),
        PercentileChart("Warm TTFT, ms", runs, &Summary::ttft_ms, &Latencies::warm),
        PercentileChart("Token gap, ms", runs, &Summary::token_gap_ms, &Latencies::all)});
    const report::Axis ttft = {"TTFT, ms (log scale)", Spacing::kLog};
    LineChart spread = {"Distribution of TTFT", ttft, {"% of requests at or below"}};
    LineChart timeline = {"TTFT of each request", {"seconds into the run"}, ttft};
    for (const Run* run : runs) {
      for (const bool is_warm : {true, false}) {
        const std::string name = run->label + (is_warm ? ", warm" : ", cold");
        const std::vector<Point> points = Timeline(*run, is_warm);
        spread.series.push_back({.name = name,
                                 .color = Color(run),
                                 .points = Distribution(points),
                                 .has_dots = false,
                                 .is_secondary = !is_warm});
        timeline.series.push_back({.name = name,
                                   .color = Color(run),
                                   .points = Thin(points),
                                   .has_line = false,
                                   .is_secondary = !is_warm});
      }
    }
    page_.AddCharts(std::vector{spread, timeline});
  }

  // The first of `figures` is drawn solid. Their names are added to the runs' labels.
  LineChart SweepChart(std::string title, report::Axis y, const Runs& runs,
                       const std::vector<std::pair<std::string, Figure>>& figures) const {
    LineChart chart = {std::move(title), {SweptName(*runs[0]), Spacing::kDoubling}, std::move(y)};
    for (const Run* run : runs) {
      for (size_t i = 0; i < figures.size(); ++i) {
        report::Series& series = chart.series.emplace_back(report::Series{
            .name = run->label + figures[i].first, .color = Color(run), .is_secondary = i > 0});
        for (const Step& step : run->steps) {
          const std::optional<double> value = figures[i].second(step.summary);
          if (value) series.points.push_back({SweptValue(run->sweep, step.load), *value});
        }
      }
    }
    return chart;
  }

  LineChart SweptLatency(std::string title, const Runs& runs, Latencies Summary::* latencies,
                         Percentiles Latencies::* which) const {
    return SweepChart(std::move(title), {"ms (log scale)", Spacing::kLog}, runs,
                      {{", p95", [=](const Summary& s) { return (s.*latencies.*which).p95; }},
                       {", p50", [=](const Summary& s) { return (s.*latencies.*which).p50; }}});
  }

  void AddSweeps(const std::string& name, const Runs& runs) {
    page_.AddHeading("Sweep over " + name);
    AddLoads(runs);
    LineChart warm = SweptLatency("Warm TTFT", runs, &Summary::ttft_ms, &Latencies::warm);
    LineChart cold = SweptLatency("Cold TTFT", runs, &Summary::ttft_ms, &Latencies::cold);
    report::Table cliffs = {.header = {"run", "cliff"}, .is_numeric = false};
    for (const Run* run : runs) {
      cliffs.rows.push_back({run->label, DescribeCliff(*run)});
      if (!run->cliff) continue;
      (run->workload.kind == WorkloadKind::kUnique ? cold : warm)
          .markers.push_back(
              {fmt::format("cliff at {}", run->cliff->after), Color(run), run->cliff->after});
    }
    const Figure cached = [](const Summary& s) {
      return s.warm_cached_share ? std::optional(*s.warm_cached_share * 100) : std::nullopt;
    };
    const Figure failed = [](const Summary& s) {
      return s.failed > 0 ? std::optional<double>(s.failed) : std::nullopt;
    };
    page_.AddTable(cliffs);
    page_.AddCharts(std::vector{
        warm, cold,
        SweepChart("Cached share of warm requests", {"% of prompt tokens"}, runs, {{"", cached}}),
        SweepChart("Throughput", {"requests a second"}, runs, {{"", &Summary::requests_per_s}}),
        SweptLatency("Token gap", runs, &Summary::token_gap_ms, &Latencies::all),
        SweepChart("Steps with failures", {"failed requests"}, runs, {{"", failed}})});
  }

  std::span<const Run> runs_;
  Page page_{"kvkeep bench"};
};

}  // namespace

std::string RenderHtml(std::span<const Run> runs) { return HtmlReport(runs).Render(); }

}  // namespace kvkeep::bench
