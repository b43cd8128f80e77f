#include "tools/plan/plan_report.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <vector>

#include "lib/plan/alternatives.h"
#include "lib/plan/plan_json.h"
#include "tools/plan/plan_tables.h"
#include "tools/plan/settings.h"
#include "tools/report/page.h"
#include "tools/report/text.h"

namespace kvkeep::plan {
namespace {

constexpr int32_t kShortestDrawnContext = 512;

std::string SettingsTitle(const Plan& plan) {
  const int32_t replicas = plan.hardware.replicas;
  return replicas > 1 ? fmt::format("Settings, for each of {} replicas", replicas) : "Settings";
}

// Powers of two, and the plan's own.
std::vector<int32_t> DrawnContexts(const Plan& plan) {
  const int32_t own = plan.options.context_tokens;
  const int32_t longest = std::max(own, plan.model.max_context);
  std::vector<int32_t> contexts = {own, longest};
  for (int32_t tokens = kShortestDrawnContext; tokens < longest; tokens *= 2) {
    if (tokens > plan.options.shared_prefix_tokens) contexts.push_back(tokens);
  }
  std::ranges::sort(contexts);
  contexts.erase(std::unique(contexts.begin(), contexts.end()), contexts.end());
  return contexts;
}

// With no memory given, it is drawn for a round amount.
report::LineChart UsersChart(const Plan& plan, SizeUnits units) {
  const Hardware& hardware = plan.hardware;
  const int64_t pool_bytes = hardware.pool_bytes.value_or(
      units == SizeUnits::kBinary ? int64_t{100} << 30 : 100'000'000'000);
  report::LineChart chart{
      .title = fmt::format(
          "Users that fit in {} of KV",
          FormatSize(pool_bytes * hardware.tensor_parallel_size * hardware.replicas, units)),
      .x = {"Context, tokens", report::Spacing::kDoubling},
      .y = {"Users", report::Spacing::kLog},
      .markers = {{"This plan", 0, static_cast<double>(plan.options.context_tokens)}}};
  for (const KvFormat format : FormatsToCompare(plan)) {
    const Footprint card = FootprintOf(plan, format, hardware.tensor_parallel_size).value();
    report::Series series{.name = KvFormatName(format), .color = chart.series.size()};
    for (const int32_t tokens : DrawnContexts(plan)) {
      const int64_t users =
          card.UsersThatFit(pool_bytes, {tokens, plan.options.shared_prefix_tokens});
      series.points.push_back({1.0 * tokens, 1.0 * users * hardware.replicas});
    }
    chart.series.push_back(std::move(series));
  }
  return chart;
}

}  // namespace

std::string TextReport(const Plan& plan, const ReportOptions& options) {
  std::string text = report::Printable(options.title) + "\n";
  for (const auto& [title, table] : TablesOf(plan, options.units)) {
    text += fmt::format("\n{}\n{}", title, report::RenderText(table));
  }
  if (!plan.notes.empty()) text += "\nNotes\n";
  for (const std::string& note : plan.notes) text += report::Printable(note) + "\n";
  text += fmt::format("\n{}\n", SettingsTitle(plan));
  for (const ServerSettings& server : SettingsFor(plan, options.model_name, options.units)) {
    text += server.title + ":\n";
    for (const std::string& line : server.lines) text += "  " + line + "\n";
  }
  return text;
}

std::string HtmlReport(const Plan& plan, const ReportOptions& options) {
  report::Page page("kvkeep plan: " + options.title);
  page.AddHeading("Users against context");
  page.AddCharts(std::array{UsersChart(plan, options.units)});
  for (const auto& [title, table] : TablesOf(plan, options.units)) {
    page.AddHeading(title);
    page.AddTable(table);
  }
  for (const std::string& note : plan.notes) page.AddParagraph(note);
  page.AddHeading(SettingsTitle(plan));
  report::Table settings{.is_numeric = false};
  for (const ServerSettings& server : SettingsFor(plan, options.model_name, options.units)) {
    for (const std::string& line : server.lines) {
      settings.rows.push_back({&line == server.lines.data() ? server.title : "", line});
    }
  }
  page.AddTable(settings);
  return page.Render();
}

std::string JsonReport(const Plan& plan, const ReportOptions& options) {
  Json json = ToJson(plan);
  for (const ServerSettings& server : SettingsFor(plan, options.model_name, options.units)) {
    json["settings"][server.id] = server.lines;
  }
  return ToIndentedText(json);
}

}  // namespace kvkeep::plan
