// The small parsers of text: JSON, server-sent events, an upstream's metrics, sizes, durations, KV
// types, Lark and GBNF grammars, and the parts of URLs. Each reads the whole input.
#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "fuzz/fuzz.h"
#include "kvkeep/kv_format.h"
#include "lib/base/strings.h"
#include "lib/base/units.h"
#include "lib/json/json.h"
#include "server/grammar/lark.h"
#include "server/grammar/rule_automata.h"
#include "server/http/origin_policy.h"
#include "server/text/utf8.h"
#include "tools/client/api_root.h"
#include "tools/client/sse_parser.h"
#include "tools/gate/upstream_load.h"

namespace kvkeep {
namespace {

// Within its limits, our builder makes what the library's does.
void CheckJson(std::string_view input) {
  const Result<Json> ours = ParseJson(input);
  if (!ours && ours.error().message.find("limit") != std::string::npos) return;
  const Json theirs = Json::parse(input, nullptr, /*allow_exceptions=*/false);
  KVKEEP_CHECK(ours ? *ours == theirs : theirs.is_discarded());
  KVKEEP_CHECK(!ours || ParseJson(ToText(*ours)).value() == theirs);
}

std::vector<SseEvent> Events(const std::vector<std::string_view>& pieces) {
  SseParser parser;
  std::vector<SseEvent> events;
  for (const std::string_view piece : pieces) {
    const std::vector<SseEvent> more = parser.Feed(piece).value();
    events.insert(events.end(), more.begin(), more.end());
  }
  return events;
}

void CheckUnits(std::string_view input) {
  if (const Result<int64_t> bytes = ParseByteSize(input)) {
    // It is printed to four digits.
    const auto printed =
        static_cast<double>(ParseByteSize(FormatByteSize(*bytes)).value_or(*bytes));
    KVKEEP_CHECK(*bytes >= 0 && std::abs(printed - *bytes) <= 1 + *bytes / 1000.0);
  }
  if (const auto time = ParseDuration(input)) {
    KVKEEP_CHECK(time->count() > 0 && ParseDuration(fmt::format("{}ms", time->count())) == *time);
  }
  if (const auto format = ParseKvFormat(input)) {
    KVKEEP_CHECK(ParseKvFormat(KvFormatName(*format)) == format);
  }
}

void CheckUrls(const std::string& input) {
  std::string escaped;
  for (const unsigned char byte : input.substr(0, 16)) escaped += fmt::format("%{:02x}", byte);
  KVKEEP_CHECK(PercentDecode(escaped) == input.substr(0, 16));
  KVKEEP_CHECK(PercentDecode(input).value_or("").size() <= input.size());
  if (const Result<std::string> root = ApiRoot(input, "--api-key")) {
    KVKEEP_CHECK(root->starts_with("http") && root->find('@') == std::string::npos);
  }

  // A server with no key answers no name that a stranger could point at it.
  for (const char* header : {"host", "origin"}) {
    const std::string value = input + ".example";
    const bool refused = OriginPolicy().Refusal({.headers = {{header, value}}}).has_value();
    KVKEEP_CHECK(refused || input.find_first_of(":/[") != std::string::npos);
  }
}

}  // namespace

void Fuzz(std::string_view input) {
  CheckJson(input);
  KVKEEP_CHECK(Events({input}) == Events(Pieces(input)));
  if (const std::optional<UpstreamLoad> load = ParseUpstreamLoad(input)) {
    KVKEEP_CHECK(load->usage >= 0 && load->waiting >= 0);
    KVKEEP_CHECK(std::isfinite(load->usage) && std::isfinite(load->waiting));
  }
  const std::string grammar = ToValidUtf8(input);
  KVKEEP_CHECK(PatternOfLark(grammar).value_or("").size() <= 16384);
  for (const auto read : {ReadGbnf, RulesOfLark}) {
    Result<std::vector<GrammarRule>> rules = read(grammar);
    if (!rules) continue;
    WorkBudget budget(200'000);
    const Result<RuleAutomata> automata = CompileRules(std::move(*rules), budget);
    KVKEEP_CHECK(!automata || !automata->root.states.empty());
  }
  CheckUnits(input);
  CheckUrls(std::string(input));
}

}  // namespace kvkeep
