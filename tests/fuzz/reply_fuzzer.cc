// A model's reply: its UTF-8, reasoning, stop strings, tool calls and the repair of their JSON.
// An input is a byte for the formats, one of options, a line of stop strings between commas, and
// the reply, in which the byte 1 stands for a hidden control token.
#include <nlohmann/json.hpp>
#include <ranges>
#include <string>
#include <utility>
#include <vector>

#include "fuzz/fuzz.h"
#include "lib/base/strings.h"
#include "server/chat/reply_parser.h"
#include "server/text/json_repair.h"
#include "server/text/utf8.h"

namespace kvkeep {
namespace {

using Kind = ReplySpan::Kind;

struct Case {
  ReplySyntax syntax{
      .tool_names = {"f", "g"},
      .argument_types = {
          {"f", "a", kStringType}, {"f", "b", kArrayType}, {"f", "c", kStringType | kNullType}}};
  bool cut_short = false;
  std::vector<std::string> stops;
};

struct Parsed {
  std::vector<ReplySpan> spans;
  std::string stop_string;
  bool too_deep = false;

  bool operator==(const Parsed&) const = default;
};

std::vector<std::string_view> Split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (const auto part : std::views::split(text, separator)) {
    parts.emplace_back(part.begin(), part.end());
  }
  return parts;
}

Case ReadCase(uint8_t formats, uint8_t options, std::string_view stops) {
  const auto take = [&](size_t choices) {
    return std::exchange(options, options / choices) % choices;
  };
  Case given;
  const size_t format = formats % (ToolFormats().size() + 1);
  given.syntax.tool_format = format == 0 ? nullptr : ToolFormats()[format - 1];
  given.syntax.reasoning_format =
      ReasoningFormats()[formats / (ToolFormats().size() + 1) % ReasoningFormats().size()];
  given.syntax.reasoning = static_cast<ReplySyntax::Reasoning>(take(3));
  given.syntax.single_call = take(2) == 1;
  given.syntax.text_is_json = take(2) == 1;
  given.cut_short = take(2) == 1;
  for (const std::string_view stop : Split(stops, ',')) {
    if (!stop.empty()) given.stops.push_back(ToValidUtf8(stop));
  }
  return given;
}

Parsed Parse(const Case& given, std::string_view reply, bool in_pieces) {
  ReplyParser parser(given.syntax, StopStrings(given.stops));
  Utf8Decoder decoder;
  Parsed parsed;
  const auto receive = [&](const std::vector<ReplySpan>& spans) {
    for (const auto& [kind, text] : spans) {
      KVKEEP_CHECK(ToValidUtf8(text) == text);
      AppendSpan(parsed.spans, kind, text);
    }
  };
  bool is_first = true;
  for (const std::string_view shown : Split(reply, '\1')) {
    if (!std::exchange(is_first, false)) receive(parser.AppendHidden("<|end|>"));
    for (const std::string_view piece : in_pieces ? Pieces(shown) : std::vector{shown}) {
      receive(parser.Append(decoder.Append(piece)));
    }
  }
  receive(parser.Finish(decoder.Flush(), given.cut_short));
  parsed.stop_string = parser.stop_string();
  parsed.too_deep = parser.too_deep();
  return parsed;
}

// With no limits, since a client's reader has its own.
bool IsJsonObject(std::string_view text) {
  return Json::parse(text, nullptr, /*allow_exceptions=*/false).is_object();
}

void CheckCallsAreWhole(const std::vector<ReplySpan>& spans) {
  for (size_t i = 0; i < spans.size(); ++i) {
    KVKEEP_CHECK(spans[i].kind != Kind::kRetraction);
    const bool follows_call = i > 0 && spans[i - 1].kind == Kind::kCall;
    KVKEEP_CHECK(follows_call == (spans[i].kind == Kind::kArguments));
    KVKEEP_CHECK(!follows_call || IsJsonObject(spans[i].text));
  }
  KVKEEP_CHECK(spans.empty() || spans.back().kind != Kind::kCall);
}

// With no marks to take out, the text is the reply as far as its first stop string.
void CheckPlainText(const std::vector<std::string>& stops, std::string_view reply) {
  const Parsed parsed = Parse({.stops = stops}, reply, /*in_pieces=*/true);
  const std::string text = parsed.spans.empty() ? "" : parsed.spans[0].text;
  const std::string whole = ToValidUtf8(reply);
  KVKEEP_CHECK(parsed.stop_string.empty() ? whole == text
                                          : whole.starts_with(text + parsed.stop_string));
  for (const std::string& stop : stops) KVKEEP_CHECK(text.find(stop) == std::string::npos);
}

void CheckRepair(const std::string& text) {
  const std::optional<std::string> repaired = RepairJsonObject(text);
  KVKEEP_CHECK(!repaired || IsJsonObject(*repaired));
  // The library also skips a byte order mark, and takes a NUL for the end.
  if (Trim(text).starts_with('{') && text.find('\0') == std::string::npos && IsJsonObject(text)) {
    KVKEEP_CHECK(repaired && Trim(*repaired) == Trim(text));
  }
}

}  // namespace

void Fuzz(std::string_view input) {
  const size_t line_end = input.find('\n', 2);
  if (line_end == std::string_view::npos) return;
  const Case given = ReadCase(input[0], input[1], input.substr(2, line_end - 2));
  const std::string_view reply = input.substr(line_end + 1);

  const Parsed whole = Parse(given, reply, /*in_pieces=*/false);
  KVKEEP_CHECK(Parse(given, reply, /*in_pieces=*/true) == whole);
  if (!given.cut_short && !whole.too_deep) CheckCallsAreWhole(whole.spans);
  CheckPlainText(given.stops, reply.substr(0, reply.find('\1')));
  CheckRepair(ToValidUtf8(reply));
}

}  // namespace kvkeep
