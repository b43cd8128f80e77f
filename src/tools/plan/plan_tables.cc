#include "tools/plan/plan_tables.h"

#include <fmt/format.h>

#include <string_view>

namespace kvkeep::plan {
namespace {

std::string Digits(int64_t number) { return fmt::format("{}", fmt::group_digits(number)); }

std::string Counted(int64_t number, std::string_view noun) {
  return fmt::format("{} {}{}", Digits(number), noun, number == 1 ? "" : "s");
}

class Tabulator {
 public:
  Tabulator(const Plan& plan, SizeUnits units)
      : plan_(plan), options_(plan.options), hardware_(plan.hardware), units_(units) {}

  report::Table Model() const {
    report::Table table{.is_numeric = false};
    const ModelSpec& model = plan_.model;
    for (const std::string& line : DescribeLayers(model)) {
      table.rows.push_back({table.rows.empty() ? "Layers" : "", line});
    }
    if (model.max_context > 0)
      table.rows.push_back({"Context", Counted(model.max_context, "token")});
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
      table.rows.push_back({label, fmt::format("{} ({} bytes)", Size(bytes), Digits(bytes))});
    };
    add("A token", plan_.bytes_per_token);
    if (plan_.bytes_per_token_past_window != plan_.bytes_per_token) {
      add("  past the window", plan_.bytes_per_token_past_window);
    }
    if (hardware_.tensor_parallel_size > 1) add("  on each card", plan_.bytes_per_token_per_gpu);
    add("A user of " + Counted(options_.context_tokens, "token"), plan_.bytes_per_user);
    if (plan_.model.state_bytes > 0) add("  of which fixed state", plan_.model.state_bytes);
    if (plan_.allocated_bytes_per_user != plan_.bytes_per_user) {
      add("  in whole blocks", plan_.allocated_bytes_per_user);
    }
    if (options_.users > 1) {
      add(Counted(options_.users, "user") +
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
    table.rows.push_back({"Users before preemption", Digits(capacity.max_users)});
    table.rows.push_back({fmt::format("Users at the {:.4g}% watermark", 100 * options_.watermark),
                          Digits(capacity.users_at_watermark)});
    table.rows.push_back({"Longest context for " + Counted(options_.users, "user"), Longest()});
    if (hardware_.card_bytes > 0) {
      const CardsNeeded& needed = plan_.cards_needed.front();
      table.rows.push_back(
          {"Cards needed for " + Counted(options_.users, "user"),
           needed.cards() == 0
               ? "no number of them will do"
               : Digits(needed.cards()) + Split(needed.replicas, needed.tensor_parallel_size)});
    }
    return table;
  }

  report::Table Cards() const {
    report::Table table{
        .header = {"Card", "Memory", "Cards", "Tensor parallel", "Replicas"},
        .note = "Give --gpu, --gpu-memory or --kv-cache-memory for the users that fit."};
    for (const CardsNeeded& needed : plan_.cards_needed) {
      const auto cell = [&](int64_t number) { return needed.cards() > 0 ? Digits(number) : "-"; };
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
                   {Digits(*alternative.running_users), Digits(*alternative.kept_users)});
      } else if (alternative.kept_users) {
        row.front() += ", keeps " + Counted(*alternative.kept_users, "user");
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
    if (replicas > 1) return fmt::format(", as {} replicas of {}", Digits(replicas), cards);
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
    std::string in_memory = tokens == kMaxContextTokens ? "any length" : Counted(tokens, "token");
    if (limit == 0 || tokens <= limit) return in_memory;
    return fmt::format("the model's {}; memory would hold {}", Digits(limit), in_memory);
  }

  const Plan& plan_;
  const PlanOptions& options_;
  const Hardware& hardware_;
  const SizeUnits units_;
};

}  // namespace

std::vector<report::TitledTable> TablesOf(const Plan& plan, SizeUnits units) {
  const Tabulator tabulator(plan, units);
  std::vector<report::TitledTable> tables = {
      {"Model", tabulator.Model()},
      {"KV cache, in " + KvFormatName(plan.options.format), tabulator.Sizes()}};
  if (plan.capacity) {
    tables.push_back({"What fits", tabulator.Fit()});
  } else if (!plan.cards_needed.empty()) {
    tables.push_back(
        {"Cards needed for " + Counted(plan.options.users, "user"), tabulator.Cards()});
  }
  tables.push_back({"What each would add", tabulator.Alternatives()});
  return tables;
}

}  // namespace kvkeep::plan
