#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "server/grammar/formats.h"
#include "server/grammar/regex.h"
#include "server/grammar/scalar_rules.h"

namespace kvkeep {
namespace {

// Where a string has a format and no `maxLength`, so that a model cannot go on with it for ever.
constexpr int64_t kRoundsOfFormat = 2048;
constexpr int64_t kLengthOfTangledFormat = 256;
constexpr int64_t kLengthOfUnknownFormat = 32768;

// For a format that counts its own parts, and so has too many states at its `maxLength`.
constexpr int64_t kShortLength = 48;

// States that count characters exactly. Past the first limit loops are counted, where they can be.
constexpr int64_t kFewCountingStates = 3584;
constexpr int64_t kMaxCountingStates = 6144;

// pydantic's HttpUrl shows only by its `maxLength`.
constexpr int64_t kLongestWebUrl = 2083;

constexpr int64_t kCharacterWidth = 3;

// Half of a surrogate pair is no character, and many readers refuse it.
std::string CharacterRule(Gbnf& gbnf) {
  const std::string hex = gbnf.Rule("[0-9a-fA-F]");
  const std::string code = gbnf.Rule(fmt::format(
      R"([0-9a-cefA-CEF] {0} {0} {0} | [dD] ([0-7] {0} {0} | [89abAB] {0} {0} "\\u" [dD] [c-fC-F] {0} {0}))",
      hex));
  return gbnf.Rule(
      fmt::format(R"([ !#-\[\]-\uD7FF\uE000-\U0010FFFF] | "\\" (["\\/bfnrt] | "u" {}))", code));
}

GbnfTerm Quoted(const GbnfTerm& text) { return {R"("\"" )" + text.text + R"( "\"")", text.width}; }

GbnfTerm StringOfLength(Gbnf& gbnf, const CountRange& length) {
  GbnfTerm text = gbnf.Repeat(CharacterRule(gbnf), length.min, length.max);
  text.width *= kCharacterWidth;
  return Quoted(text);
}

struct TextLimits {
  CountRange length;
  std::vector<std::pair<const SchemaNode*, std::string_view>> patterns;
  std::set<std::string_view> formats;
  std::set<std::string_view> wider_formats;  // For when those leave the patterns no text.
  const SchemaNode* with_format = nullptr;

  std::string Key() const {
    std::string key = fmt::format("#string {} {}", length.min, length.max.value_or(-1));
    for (const auto& [node, text] : patterns) key += fmt::format(" p{}:{}", text.size(), text);
    for (const std::string_view name : formats) key += fmt::format(" f{}:{}", name.size(), name);
    for (const std::string_view name : wider_formats) {
      key += fmt::format(" w{}:{}", name.size(), name);
    }
    return key;
  }
};

std::string_view ReadFormat(const SchemaNode& node) {
  // zod's names for tests of ordinary text, which it also writes as patterns.
  constexpr std::array<std::string_view, 6> kPlain = {"",         "starts_with", "ends_with",
                                                      "includes", "lowercase",   "uppercase"};
  const std::string* encoding = node.ReadString("contentEncoding");
  if (encoding != nullptr && encoding->starts_with("base64")) return *encoding;
  const std::string* format = node.ReadString("format");
  if (format == nullptr || std::ranges::count(kPlain, *format) > 0) return "";
  if (*format == "regex" || *format == "json-string") {
    node.Refuse("format", "is not a format that can be enforced");
  }
  return *format;
}

TextLimits ReadTextLimits(const SchemaNodes& nodes) {
  TextLimits limits{.length = ReadCounts(nodes, "minLength", "maxLength")};
  for (const SchemaNode& node : nodes) {
    const std::string* pattern = node.ReadString("pattern");
    if (pattern != nullptr) limits.patterns.emplace_back(&node, *pattern);
    std::string_view format = ReadFormat(node);
    if (format.empty()) continue;
    // zod writes these beside a pattern that says what it takes: a time with no zone or seconds.
    const bool is_overruled = pattern != nullptr && (format == "time" || format == "date-time");
    if (!is_overruled) limits.wider_formats.insert(format);
    if (format == "uri" && limits.length.max.value_or(INT64_MAX) <= kLongestWebUrl) {
      format = kWebUrlFormat;
    }
    if (format == "base64url" && pattern != nullptr) format = kUnpaddedBase64UrlFormat;
    // zod's pattern counts each label as well as the whole, which squares the states.
    if (format == "hostname" && pattern != nullptr && pattern->starts_with("^(?=")) {
      format = kShortHostFormat;
    }
    limits.formats.insert(format);
    limits.with_format = &node;
  }
  return limits;
}

class StringWriter {
 public:
  StringWriter(const TextLimits& limits, Gbnf& gbnf, WorkBudget& budget)
      : limits_(limits), has_format_(!limits.formats.empty()), gbnf_(gbnf), budget_(budget) {}

  // Nothing if no text fits.
  std::optional<GbnfTerm> Write() {
    std::optional<Automaton> text = Matching(OfFormats(limits_.formats));
    if (text && text->states.empty() && limits_.wider_formats != limits_.formats) {
      text = Matching(OfFormats(limits_.wider_formats));
    }
    if (text) {
      const bool is_long_enough =
          text->states.empty() || limits_.length.min <= (text->states[0].accepts ? 0 : 1);
      if (!is_long_enough) text = OfLength(*text, std::nullopt);
      std::optional<GbnfTerm> term = text ? Bounded(*text) : std::nullopt;
      if (term) return Quoted(*term);
      if (is_empty_) return std::nullopt;
      Refuse("is too complex to enforce");
    }
    CountRange length = limits_.length;
    if (has_format_ && !length.max) length.max = length.min + kLengthOfUnknownFormat;
    return StringOfLength(gbnf_, length);
  }

  // Names the last pattern, or else a format.
  void Refuse(std::string_view problem, ErrorCode code = ErrorCode::kUnsupported) {
    const bool has_pattern = !limits_.patterns.empty();
    const SchemaNode* node = has_pattern ? limits_.patterns.back().first : limits_.with_format;
    node->Refuse(has_pattern ? "pattern" : "format", problem, code);
    is_exact_ = false;
  }

  bool is_exact() const { return is_exact_; }

 private:
  // Like the next, it gives nothing for any text.
  std::optional<Automaton> OfFormats(const std::set<std::string_view>& formats) {
    std::optional<Automaton> all;
    for (const std::string_view format : formats) {
      const Automaton* text = TextOfFormat(format);
      if (text == nullptr) continue;
      if (budget_.Spend(32 * std::ssize(text->states))) {
        all = all ? Intersect(all, *text, budget_) : *text;
        if (all) continue;
      }
      Refuse("is too complex to enforce");
    }
    return all;
  }

  std::optional<Automaton> Matching(std::optional<Automaton> text) {
    for (const auto& [node, pattern] : limits_.patterns) {
      Result<std::optional<Automaton>> both =
          TextMatching(pattern, budget_, text ? *text : AnyValidText());
      if (both && *both) {
        text = std::move(*both);
        continue;
      }
      node->Refuse("pattern", both ? "is too complex to enforce"
                                   : "cannot be enforced: it " + both.error().message);
      is_exact_ = false;
    }
    return text;
  }

  std::optional<Automaton> OfLength(const Automaton& text, std::optional<int64_t> max) {
    return Intersect(text, TextOfLength(limits_.length.min, max, budget_), budget_);
  }

  std::optional<GbnfTerm> Bounded(const Automaton& text) {
    is_empty_ = text.states.empty();
    if (is_empty_) return std::nullopt;
    const std::optional<int64_t> max = limits_.length.max;
    if (!max && !has_format_) return gbnf_.Accepted(text);
    const int64_t looping = CountLoopingStates(text);
    if (const std::optional<LoopedAutomaton> looped = SplitLoops(text)) {
      const int64_t rounds = max ? looped->RoundsWithin(*max).value_or(0) : kRoundsOfFormat;
      if (rounds > 0 && (!max || looping == 0 || looping * *max > kFewCountingStates)) {
        return gbnf_.Accepted(*looped, rounds);
      }
    }
    const int64_t min = limits_.length.min;
    const int64_t wanted = max.value_or(min + kLengthOfTangledFormat);
    const int64_t most = std::min(wanted, min + kMaxCountingStates / std::max<int64_t>(looping, 1));
    std::optional<Automaton> counted = OfLength(text, most);
    is_empty_ = counted && counted->states.empty() && most == wanted;
    if (!counted && has_format_ && most > kShortLength) counted = OfLength(text, kShortLength);
    if (!counted || counted->states.empty()) return std::nullopt;
    return gbnf_.Accepted(*counted);
  }

  const TextLimits& limits_;
  const bool has_format_;
  Gbnf& gbnf_;
  WorkBudget& budget_;
  bool is_exact_ = true;  // Nothing has been left out.
  bool is_empty_ = false;
};

}  // namespace

std::optional<GbnfTerm> StringRule(const SchemaNodes& nodes, Gbnf& gbnf, WorkBudget& budget) {
  const TextLimits limits = ReadTextLimits(nodes);
  if (limits.length.is_empty()) return std::nullopt;
  const std::string key = limits.Key();
  budget.Spend(std::ssize(key) / 8);
  if (const GbnfTerm* known = gbnf.Recall(key)) return *known;
  StringWriter writer(limits, gbnf, budget);
  std::optional<GbnfTerm> term = writer.Write();
  if (term && writer.is_exact()) return gbnf.Remember(key, std::move(*term));
  if (term || nodes.size() > 1) return term;
  writer.Refuse("leaves no value that can be generated", ErrorCode::kInvalidArgument);
  const TextLimits of_patterns{.length = limits.length, .patterns = limits.patterns};
  if (!limits.formats.empty()) term = StringWriter(of_patterns, gbnf, budget).Write();
  return term ? *term : StringOfLength(gbnf, limits.length);
}

}  // namespace kvkeep
