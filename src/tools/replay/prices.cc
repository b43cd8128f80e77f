#include "tools/replay/prices.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "tools/report/text.h"

namespace kvkeep {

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

report::Table BillTable(std::span<const NamedTokens> rows, const Prices& prices) {
  report::Table table{
      .header = {"", "Without a cache", "With it", "Saved on input", "Saved in all"},
      .note = fmt::format("At {} for a million input tokens, {} cached and {} output.",
                          prices.input, prices.cached, prices.output)};
  for (const auto& [name, tokens] : rows) {
    const Bill bill = BillFor(tokens, prices);
    table.rows.push_back({name, report::FormatNumber(bill.without_cache),
                          report::FormatNumber(bill.with_cache),
                          fmt::format("{:.1f}%", 100 * bill.input_saving),
                          fmt::format("{:.1f}%", 100 * bill.saving)});
  }
  return table;
}

Json ToJson(const Bill& bill) {
  return {{"without_cache", bill.without_cache},
          {"with_cache", bill.with_cache},
          {"input_saving", bill.input_saving},
          {"saving", bill.saving}};
}

}  // namespace kvkeep
