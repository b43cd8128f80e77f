#include "tools/plan/plan_report.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <string_view>
#include <vector>

#include "lib/plan/plan.h"
#include "lib/plan/plan_json.h"
#include "tools/report/page.h"
#include "tools/report/text.h"

namespace kvkeep::plan {
namespace {

using report::FormatCount;

std::string FormatSize(int64_t bytes, SizeUnits units) {
  const bool is_binary = units == SizeUnits::kBinary;
  constexpr std::array kPrefixes = {"", "K", "M", "G", "T", "P", "E"};
  const double step = is_binary ? 1024 : 1000;
  auto number = static_cast<double>(bytes);
  size_t power = 0;
  for (; number >= step; ++power) number /= step;
  return fmt::format("{:.{}f} {}{}B", number, power == 0 ? 0 : 1 + (number < 10), kPrefixes[power],
                     is_binary && power > 0 ? "i" : "");
}

// The tables that the text and the page have in common.
class PlanTables {
 public:
  PlanTables(const Plan& plan, SizeUnits units)
      : plan_(plan), options_(plan.options), hardware_(plan.hardware), units_(units) {}

  report::Table Model() const {
    report::Table table{.is_numeric = false};
    const ModelSpec& model = plan_.model;
    for (const std::string& line : DescribeLayers(model)) {
      table.rows.push_back({table.rows.empty() ? "Layers" : "", line});
    }
    if (model.max_context > 0)
      table.rows.push_back({"Context", FormatCount(model.max_context, "token")});
    if (hardware_.weight_bytes) {
      const std::string parameters = model.weights ? fmt::format(", for {:.3g} billion parameters",
                                                                 model.weights->parameters / 1e9)
                                                   : "";
      table.rows.push_back({"Weights", Size(*hardware_.weight_bytes) + parameters});
    }
    return table;
  }

  report::Table Sizes() const {
    report::Table table{.is_numeric = false};
    const auto add = [&](const std::string& label, int64_t bytes) {
      table.rows.push_back({label, fmt::format("{} ({} bytes)", Size(bytes), FormatCount(bytes))});
    };
    add("A token", plan_.bytes_per_token);
    if (plan_.bytes_per_token_past_window != plan_.bytes_per_token) {
      add("  past the window", plan_.bytes_per_token_past_window);
    }
    if (hardware_.tensor_parallel_size > 1) add("  on each card", plan_.bytes_per_token_per_gpu);
    add("A user of " + FormatCount(options_.context_tokens, "token"), plan_.bytes_per_user);
    if (plan_.model.state_bytes > 0) add("  of which fixed state", plan_.model.state_bytes);
    if (plan_.allocated_bytes_per_user != plan_.bytes_per_user) {
      add("  in whole blocks", plan_.allocated_bytes_per_user);
    }
    if (options_.users > 1) {
      add(FormatCount(options_.users, "user") +
              (options_.shared_prefix_tokens > 0 ? ", with their prefix once" : ""),
          plan_.total_bytes);
    }
    return table;
  }

  report::Table Fit() const {
    const Capacity& capacity = *plan_.capacity;
    const int64_t gpus = int64_t{hardware_.tensor_parallel_size} * hardware_.replicas;
    report::Table table{.is_numeric = false};
    if (hardware_.card_bytes > 0) {
      table.rows.push_back(
          {"Cards", fmt::format("{} x {}{}", gpus, CardName(plan_.cards_needed[0]),
                                Split(hardware_.replicas, hardware_.tensor_parallel_size))});
    }
    table.rows.push_back({"Memory for KV", Size(*hardware_.pool_bytes * gpus) + Basis()});
    table.rows.push_back({"Users before preemption", FormatCount(capacity.max_users)});
    table.rows.push_back({fmt::format("Users at the {:.4g}% watermark", 100 * options_.watermark),
                          FormatCount(capacity.users_at_watermark)});
    table.rows.push_back({"Longest context for " + FormatCount(options_.users, "user"), Longest()});
    if (hardware_.card_bytes > 0) {
      const CardsNeeded& needed = plan_.cards_needed.front();
      table.rows.push_back({"Cards needed for " + FormatCount(options_.users, "user"),
                            needed.cards() == 0
                                ? "no number of them will do"
                                : FormatCount(needed.cards()) +
                                      Split(needed.replicas, needed.tensor_parallel_size)});
    }
    return table;
  }

  report::Table Cards() const {
    report::Table table{
        .header = {"Card", "Memory", "Cards", "Tensor parallel", "Replicas"},
        .note = "Give --gpu, --gpu-memory or --kv-cache-memory for the users that fit."};
    for (const CardsNeeded& needed : plan_.cards_needed) {
      const auto cell = [&](int64_t number) {
        return needed.cards() > 0 ? FormatCount(number) : "-";
      };
      table.rows.push_back({needed.gpu, Size(needed.card_bytes), cell(needed.cards()),
                            cell(needed.tensor_parallel_size), cell(needed.replicas)});
    }
    return table;
  }

  report::Table Alternatives() const {
    report::Table table{.header = {"", "A further user"}};
    if (plan_.capacity) {
      table.header.insert(table.header.end(), {"Users running", "Users kept"});
      table.note = "Users kept are running, or idle with their KV still cached. ";
    }
    table.note +=
        fmt::format("The rows after the KV types are with {}.", KvFormatName(options_.format));
    for (const Alternative& alternative : plan_.alternatives) {
      std::vector<std::string>& row = table.rows.emplace_back();
      row = {alternative.label +
                 (alternative.tier_bytes > 0 ? " of " + Size(alternative.tier_bytes) : "") +
                 (alternative.is_example ? " (example)" : ""),
             Size(alternative.bytes_per_user)};
      if (plan_.capacity) {
        row.insert(row.end(),
                   {FormatCount(*alternative.running_users), FormatCount(*alternative.kept_users)});
      } else if (alternative.kept_users) {
        row.front() += ", keeps " + FormatCount(*alternative.kept_users, "user");
      }
    }
    return table;
  }

 private:
  std::string Size(int64_t bytes) const { return FormatSize(bytes, units_); }

  std::string CardName(const CardsNeeded& card) const {
    return card.gpu.empty() ? Size(card.card_bytes)
                            : fmt::format("{} of {}", card.gpu, Size(card.card_bytes));
  }

  static std::string Split(int64_t replicas, int32_t cards) {
    if (replicas > 1) return fmt::format(", as {} replicas of {}", FormatCount(replicas), cards);
    return cards > 1 ? ", in tensor parallel" : "";
  }

  std::string Basis() const {
    const HardwareOptions& given = options_.hardware;
    if (hardware_.card_bytes == 0) return "";
    if (given.headroom) {
      return fmt::format(": what the weights leave, less {:.4g}%", 100 * *given.headroom);
    }
    return fmt::format(": {:.4g}% of all memory, less the weights",
                       100 * given.gpu_memory_utilization.value_or(kDefaultGpuMemoryUtilization));
  }

  std::string Longest() const {
    const int32_t tokens = plan_.capacity->longest_context;
    const int32_t limit = plan_.model.max_context;
    std::string in_memory =
        tokens == kMaxContextTokens ? "any length" : FormatCount(tokens, "token");
    if (limit == 0 || tokens <= limit) return in_memory;
    return fmt::format("the model's {}; memory would hold {}", FormatCount(limit), in_memory);
  }

  const Plan& plan_;
  const PlanOptions& options_;
  const Hardware& hardware_;
  const SizeUnits units_;
};

std::vector<report::TitledTable> TablesOf(const Plan& plan, SizeUnits units) {
  const PlanTables make(plan, units);
  std::vector<report::TitledTable> tables = {
      {"Model", make.Model()}, {"KV cache, in " + KvFormatName(plan.options.format), make.Sizes()}};
  if (plan.capacity) {
    tables.push_back({"What fits", make.Fit()});
  } else if (!plan.cards_needed.empty()) {
    tables.push_back({"Cards needed for " + FormatCount(plan.options.users, "user"), make.Cards()});
  }
  tables.push_back({"What each would add", make.Alternatives()});
  return tables;
}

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
  text += report::RenderText(TablesOf(plan, options.units));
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
  page.AddTables(TablesOf(plan, options.units));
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
