#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <string_view>

#include "lib/json/json.h"
#include "tools/lint/lint.h"
#include "tools/report/table.h"
#include "tools/report/text.h"

namespace kvkeep::lint {
namespace {

constexpr int kResultsVersion = 1;
constexpr double kLeastUsefulHitRate = 0.1;

struct KindWords {
  std::string_view name;
  std::string_view fault;
  std::string_view remedy;
};

// In the order of Kind.
constexpr std::array<KindWords, 6> kKindWords = {{
    {"timestamp", "A timestamp ahead of stable text", "Move it to the last message."},
    {"id", "An id ahead of stable text", "Move it behind that text, or leave it out."},
    {"variable_text", "Text that varies, ahead of stable text", "Move it behind that text."},
    {"retrieved_text", "Retrieved text ahead of instructions", "Put the instructions first."},
    {"tool_order", "Tools in changing order",
     "Send tools, and their keys, in one order, with optional tools last."},
    {"rewritten_history", "Rewritten history",
     "Only append to a conversation, and shorten it seldom, in large steps."},
}};

const KindWords& WordsFor(Kind kind) { return kKindWords.at(static_cast<size_t>(kind)); }

std::string Percent(const Usage& usage) { return fmt::format("{:.1f}%", 100 * usage.hit_rate()); }

std::string RenderFinding(const Finding& finding) {
  std::string place = fmt::format("line {}, {}", finding.line, finding.field);
  if (finding.character) place += fmt::format(", character {}", *finding.character);
  const KindWords& words = WordsFor(finding.kind);
  return fmt::format(
      "\n{}\n  First at {}: \"{}\"\n  Requests: {}. Tokens lost: {}. Hit rate with only this "
      "fixed: {}.\n  {}\n",
      words.fault, place, report::Printable(finding.excerpt), fmt::group_digits(finding.requests),
      fmt::group_digits(finding.tokens_lost), Percent(finding.if_fixed), words.remedy);
}

}  // namespace

bool Results::caching_helps() const {
  return std::max(if_fixed.hit_rate(), with_replies.hit_rate()) >= kLeastUsefulHitRate;
}

std::string RenderText(const Results& results) {
  const auto count = [](int64_t number) { return fmt::format("{}", fmt::group_digits(number)); };
  report::Table table{.rows = {{"Requests", count(results.requests)}}};
  if (results.skipped > 0) table.rows.push_back({"Skipped", count(results.skipped)});
  table.rows.push_back({"Prompt tokens", count(results.as_sent.prompt_tokens)});
  table.rows.push_back({"Hit rate", Percent(results.as_sent)});
  if (results.with_replies.cached_tokens > results.as_sent.cached_tokens) {
    table.rows.push_back({"  with the server's own replies", Percent(results.with_replies)});
  }
  if (!results.findings.empty()) {
    table.rows.push_back({"  with stable parts first", Percent(results.if_fixed)});
  }
  std::string text = report::RenderText(table);
  for (const Finding& finding : results.findings) text += RenderFinding(finding);
  if (!results.caching_helps()) {
    return text + "\nThese prompts are nearly all unique text, so caching cannot help.\n";
  }
  return results.findings.empty() ? text + "\nNo faults found.\n" : text;
}

std::string ToJson(const Results& results) {
  Json findings = Json::array();
  for (const Finding& finding : results.findings) {
    findings.push_back({{"kind", WordsFor(finding.kind).name},
                        {"line", finding.line},
                        {"field", finding.field},
                        {"character", OrNull(finding.character)},
                        {"text", finding.excerpt},
                        {"requests", finding.requests},
                        {"tokens_lost", finding.tokens_lost},
                        {"hit_rate_if_fixed", finding.if_fixed.hit_rate()}});
  }
  const Json document = {{"version", kResultsVersion},
                         {"requests", results.requests},
                         {"skipped", results.skipped},
                         {"prompt_tokens", results.as_sent.prompt_tokens},
                         {"cached_tokens", results.as_sent.cached_tokens},
                         {"hit_rate", results.as_sent.hit_rate()},
                         {"hit_rate_with_replies", results.with_replies.hit_rate()},
                         {"hit_rate_if_fixed", results.if_fixed.hit_rate()},
                         {"caching_helps", results.caching_helps()},
                         {"findings", std::move(findings)}};
  return ToIndentedText(document);
}

}  // namespace kvkeep::lint
