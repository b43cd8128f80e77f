#include "tools/replay/simulation/replay_report.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <vector>

#include "tools/replay/hit_report.h"
#include "tools/replay/simulation/study_report.h"

namespace kvkeep {
namespace {

// For each of the hit rates, in order.
std::vector<NamedTokens> TokensByCapacity(const ReplayReport& replay) {
  int64_t output_tokens = 0;
  for (const TraceRequest& request : replay.trace.requests) output_tokens += request.output_tokens;
  std::vector<NamedTokens> rows;
  rows.reserve(replay.rates.results.size());
  for (const HitRate& result : replay.rates.results) {
    rows.push_back({fmt::format("{} blocks, {}", fmt::group_digits(result.capacity_blocks),
                                kReplayPolicyNames[static_cast<size_t>(result.policy)]),
                    {replay.rates.input_tokens, result.hit_tokens, output_tokens}});
  }
  return rows;
}

std::vector<report::TitledTable> FurtherTables(const ReplayReport& replay) {
  std::vector<report::TitledTable> tables;
  if (replay.study) tables = TablesOf(*replay.study, replay.prices);
  if (replay.prices) {
    tables.insert(tables.begin(), {"Cost", BillTable(TokensByCapacity(replay), *replay.prices)});
  }
  return tables;
}

}  // namespace

std::string ReplayReport::Text() const {
  std::string text = HitRatesText(trace, rates);
  for (const auto& [title, table] : FurtherTables(*this)) {
    text += fmt::format("\n{}\n{}", title, report::RenderText(table));
  }
  return text;
}

std::string ReplayReport::JsonText() const {
  Json json = HitRatesJson(trace, rates);
  if (prices) {
    for (size_t index = 0; const NamedTokens& row : TokensByCapacity(*this)) {
      json["results"][index++]["cost"] = ToJson(BillFor(row.tokens, *prices));
    }
  }
  if (study) json["simulation"] = ToJson(*study, prices);
  return ToIndentedText(json);
}

std::string ReplayReport::Html(std::string_view title) const {
  report::Page page(title);
  AddHitRates(trace, rates, page);
  for (const auto& [heading, table] : FurtherTables(*this)) {
    page.AddHeading(heading);
    page.AddTable(table);
  }
  return page.Render();
}

}  // namespace kvkeep
