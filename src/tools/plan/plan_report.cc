#include "tools/plan/plan_report.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <optional>
#include <string_view>
#include <vector>

#include "lib/plan/plan.h"
#include "lib/plan/plan_json.h"
#include "lib/plan/restore.h"
#include "tools/plan/server_settings.h"
#include "tools/report/page.h"
#include "tools/report/text.h"

namespace kvkeep::plan {
namespace {

using report::FormatCount;

std::string FormatSeconds(double seconds) {
  return seconds < 1 ? report::FormatNumber(1000 * seconds) + " ms"
                     : report::FormatNumber(seconds) + " s";
}

// The tables that the text and the page have in common.
class PlanTables {
 public:
  PlanTables(const Plan& plan, SizeUnits units)
      : plan_(plan), options_(plan.options), hardware_(plan.hardware), units_(units) {}

  report::Table Model(const std::string& name) const {
    report::Table table{.rows = {{"Name", report::Printable(name)}}, .is_numeric = false};
    const ModelSpec& model = plan_.model;
    for (const std::string& line : DescribeLayers(model)) {
      table.rows.push_back({table.rows.size() == 1 ? "Layers" : "", line});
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
    if (plan_.state_bytes_per_user > 0) add("  of which fixed state", plan_.state_bytes_per_user);
    if (plan_.allocated_bytes_per_user != plan_.bytes_per_user) {
      add("  in whole blocks", plan_.allocated_bytes_per_user);
    }
    if (plan_.checkpoint_bytes > 0) add("A checkpoint of the state", plan_.checkpoint_bytes);
    if (plan_.checkpoint_bytes > 0 && plan_.bytes_per_token > 0) {
      table.rows.back().back() += fmt::format(
          ", as much as {}", FormatCount(plan_.checkpoint_bytes / plan_.bytes_per_token, "token"));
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
    const int64_t gpus = hardware_.cards();
    report::Table table{.is_numeric = false};
    if (hardware_.card_bytes > 0) {
      table.rows.push_back({"Cards", fmt::format("{} x {}{}", gpus, CardName(plan_.cards_needed[0]),
                                                 DescribeSplit(hardware_.replicas,
                                                               hardware_.tensor_parallel_size))});
    }
    table.rows.push_back({"Memory for KV", Size(*hardware_.pool_bytes * gpus) + Basis()});
    if (hardware_.pool_bytes == 0) return table;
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
                                      DescribeSplit(needed.replicas, needed.tensor_parallel_size)});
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
    if (plan_.model.is_recurrent()) table.note += " A tier also holds each user's checkpoints.";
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

  report::Table Restore(const RestoreEstimate& estimate) const {
    report::Table table{.header = {"", "Time", "Beats recomputing"}, .is_numeric = false};
    if (estimate.recompute_seconds) {
      table.rows.push_back({"Recomputing", FormatSeconds(*estimate.recompute_seconds), ""});
    }
    for (const RestoreSource& source : estimate.sources) {
      table.rows.push_back(
          {std::string(source.label), FormatSeconds(source.seconds), WhenItWins(source)});
    }
    if (estimate.break_even_disk_rate) {
      table.note = fmt::format("At this length a disk wins if it reads more than {} a second.",
                               Size(*estimate.break_even_disk_rate));
    }
    return table;
  }

  report::Table Assumptions(const RestoreEstimate& estimate) const {
    const RestoreRates& rates = options_.rates;
    const std::string prefill =
        estimate.flops_per_second
            ? fmt::format("{} TFLOP/s: {:.0f}% of the peak for 16 bits",
                          report::FormatNumber(*estimate.flops_per_second / 1e12),
                          100 * kShareOfPeakFlops)
            : "not known: it needs --gpu, and a count of the model's parameters";
    return {.rows = {{"Prefill", prefill},
                     {"Disk", fmt::format("{:.0f}% of {} a second (--disk-bandwidth)",
                                          100 * kShareOfDiskRate, Size(rates.disk))},
                     {"Cipher", Size(rates.cipher) + " a second (--cipher-bandwidth)"},
                     {"PCIe, to each card", Size(rates.ram) + " a second (--ram-bandwidth)"},
                     {"The store's latency", FormatSeconds(kStoreLatencySeconds)}},
            .is_numeric = false};
  }

 private:
  std::string Size(int64_t bytes) const { return FormatSize(bytes, units_); }

  std::string CardName(const CardsNeeded& card) const {
    return card.gpu.empty() ? Size(card.card_bytes)
                            : fmt::format("{} of {}", card.gpu, Size(card.card_bytes));
  }

  std::string WhenItWins(const RestoreSource& source) const {
    if (!source.beats_recompute) {
      return fmt::format("if prefill is below {} tokens a second",
                         FormatCount(std::llround(options_.context_tokens / source.seconds)));
    }
    if (!source.break_even_tokens) return "never, within the model's context";
    return *source.break_even_tokens == 1
               ? "always"
               : "from " + FormatCount(*source.break_even_tokens, "token");
  }

  std::string Basis() const {
    const HardwareOptions& given = options_.hardware;
    if (hardware_.card_bytes == 0) return "";
    if (given.headroom) {
      return fmt::format(": what the weights leave, less {:.4g}%", 100 * *given.headroom);
    }
    if (given.gpu_memory_utilization) {
      return fmt::format(": {:.4g}% of all memory, less the weights",
                         100 * *given.gpu_memory_utilization);
    }
    return fmt::format(": what the weights leave, less {:.4g}% of each card for activations",
                       100 * (1 - kDefaultGpuMemoryUtilization));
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

// A plan, and the one to deploy: the same, unless its users need more memory than it has.
struct Proposal {
  explicit Proposal(const Plan& plan) : given(plan), enlarged(EnlargeToFit(plan)) {}

  const Plan& deployed() const { return enlarged ? *enlarged : given; }
  // Cards that hold only weights have nothing to compare.
  const Plan& compared() const { return given.hardware.pool_bytes == 0 ? deployed() : given; }
  // For the title of what is about `plan`.
  std::string On(const Plan& plan, SizeUnits units) const {
    return &plan == &given ? "" : ", on " + DescribeMemory(plan, units);
  }

  std::vector<ServerSettings> Settings(const ReportOptions& options) const {
    return SettingsFor(deployed(), options, enlarged.has_value());
  }

  const Plan& given;
  const std::optional<Plan> enlarged;
};

std::vector<report::TitledTable> TablesOf(const Proposal& proposal, const ReportOptions& options) {
  const Plan& plan = proposal.given;
  const SizeUnits units = options.units;
  const PlanTables make(plan, units);
  std::vector<report::TitledTable> tables = {
      {"Model", make.Model(options.title)},
      {"KV cache, in " + KvFormatName(plan.options.format), make.Sizes()}};
  if (plan.capacity) {
    tables.push_back({"What fits", make.Fit()});
  } else if (!plan.cards_needed.empty()) {
    tables.push_back({"Cards needed for " + FormatCount(plan.options.users, "user"), make.Cards()});
  }
  const PlanTables deployed(proposal.deployed(), units);
  const std::string on_deployed = proposal.On(proposal.deployed(), units);
  if (proposal.enlarged) tables.push_back({"What fits" + on_deployed, deployed.Fit()});
  tables.push_back({"What each would add" + proposal.On(proposal.compared(), units),
                    PlanTables(proposal.compared(), units).Alternatives()});
  const RestoreEstimate estimate = EstimateRestore(proposal.deployed());
  tables.push_back({"Restoring " + FormatCount(plan.options.context_tokens, "token") + on_deployed,
                    deployed.Restore(estimate)});
  tables.push_back({"Those are estimates for one request at a time, which assume",
                    deployed.Assumptions(estimate)});
  return tables;
}

constexpr int32_t kShortestDrawnContext = 512;

std::string SettingsTitle(const Proposal& proposal, SizeUnits units) {
  const int32_t replicas = proposal.deployed().hardware.replicas;
  return "Settings" + proposal.On(proposal.deployed(), units) +
         (replicas > 1 ? fmt::format(", for each of {} replicas", replicas) : "");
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
      .title = fmt::format("Users that fit in {} of KV",
                           FormatSize(pool_bytes * hardware.cards(), units)),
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
  const Proposal proposal(plan);
  std::string text = Verdict(plan, proposal.enlarged, options.units) + "\n";
  text += report::RenderText(TablesOf(proposal, options));
  if (!plan.notes.empty()) text += "\nNotes\n";
  for (const std::string& note : plan.notes) text += report::Printable(note) + "\n";
  text += fmt::format("\n{}\n", SettingsTitle(proposal, options.units));
  for (const ServerSettings& server : proposal.Settings(options)) {
    text += server.title + ":\n";
    for (const std::string& line : server.lines) text += "  " + line + "\n";
  }
  return text;
}

std::string HtmlReport(const Plan& plan, const ReportOptions& options) {
  report::Page page("kvkeep plan: " + options.title);
  const Proposal proposal(plan);
  page.AddParagraph(Verdict(plan, proposal.enlarged, options.units));
  page.AddHeading("Users against context");
  page.AddCharts(std::array{UsersChart(proposal.compared(), options.units)});
  page.AddTables(TablesOf(proposal, options));
  for (const std::string& note : plan.notes) page.AddParagraph(note);
  page.AddHeading(SettingsTitle(proposal, options.units));
  report::Table settings{.is_numeric = false};
  for (const ServerSettings& server : proposal.Settings(options)) {
    for (const std::string& line : server.lines) {
      settings.rows.push_back({&line == server.lines.data() ? server.title : "", line});
    }
  }
  page.AddTable(settings);
  return page.Render();
}

std::string JsonReport(const Plan& plan, const ReportOptions& options) {
  Json json = ToJson(plan, options.units);
  for (const ServerSettings& server : Proposal(plan).Settings(options)) {
    json["settings"][server.id] = server.lines;
  }
  return ToIndentedText(json);
}

}  // namespace kvkeep::plan
