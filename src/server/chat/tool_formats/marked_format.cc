#include "server/chat/tool_formats/marked_format.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <utility>

#include "lib/base/strings.h"

namespace kvkeep {
namespace {

class MarkedParser final : public CallsParser {
 public:
  MarkedParser(const ReplySyntax& syntax, const MarkedFormat& format)
      : CallsParser(syntax), format_(format), layout_(format.layout()) {}

 private:
  void AddBeforeText(char byte) override {
    // Models often close a call with a brace too many.
    if (HoldSpace(byte, /*separators=*/"}")) return;
    mark_ += byte;
    if (mark_ == layout_.open) return OpenFirstCall();
    if (layout_.open.starts_with(mark_)) return;
    if (!has_call()) return RereadAsText();
    if (in_list_ && layout_.again.starts_with(mark_)) {
      if (mark_ == layout_.again) OpenCall(format_.NewReader(syntax_));
      return;
    }
    const auto end = std::ranges::find_if(
        layout_.ends, [&](std::string_view each) { return each.starts_with(mark_); });
    if (end == layout_.ends.end()) return RereadAsText();
    if (mark_ != *end) return;
    DropHeld();
    if (!layout_.close.ends_with(*end)) return;
    in_list_ = false;
    if (syntax_.single_call) stop_ = Stop::kComplete;
  }

  void AddToText(char byte) override {
    if (syntax_.text_is_json) return CallsParser::AddToText(byte);
    // Only the last line breaks can be the template's.
    if (mark_.empty() && byte == '\n') {
      if (space_.size() == layout_.gap.size()) return Emit(ReplySpan::Kind::kText, "\n");
      space_ += byte;
      return;
    }
    mark_ += byte;
    if (mark_ == layout_.open) return OpenFirstCall();
    if (layout_.open.starts_with(mark_)) return;
    Emit(ReplySpan::Kind::kText, std::exchange(space_, {}) + mark_[0]);
    mark_.erase(0, 1);
    RereadAsText();
  }

  void OpenFirstCall() {
    in_list_ = !layout_.again.empty();
    OpenCall(format_.NewReader(syntax_), Trim(layout_.first));
  }

  const MarkedFormat& format_;
  const CallLayout& layout_;
  bool in_list_ = false;
};

struct MarkBrackets {
  std::string_view open;
  std::string_view close;
  std::string_view escaped_open;
};

constexpr std::array<MarkBrackets, 3> kMarkBrackets = {
    {{"<", ">", "\\u003c"}, {"[", "]", "\\u005b"}, {"◁", "▷", "\\u25c1"}}};
constexpr size_t kMaxEscapedMarkBytes = 64;

bool BeginsWithMark(std::string_view text, const MarkBrackets& brackets) {
  if (!text.starts_with(brackets.open)) return false;
  const size_t close = text.substr(0, kMaxEscapedMarkBytes).find(brackets.close);
  if (close == std::string_view::npos) return false;
  return text.starts_with("<|") || text.starts_with("<｜") ||
         IsReplyMark(text.substr(0, close + brackets.close.size()));
}

// In an assistant's text a mark becomes a token, so each has its first character escaped, as in a
// string of JSON or Python. Other text stays as the model wrote it, so that it hits.
std::string EscapeMarks(std::string_view call) {
  std::string escaped;
  while (!call.empty()) {
    const auto mark = std::ranges::find_if(
        kMarkBrackets, [&](const MarkBrackets& each) { return BeginsWithMark(call, each); });
    const bool is_mark = mark != kMarkBrackets.end();
    escaped += is_mark ? mark->escaped_open : call.substr(0, 1);
    call.remove_prefix(is_mark ? mark->open.size() : 1);
  }
  return escaped;
}

}  // namespace

bool MarkedFormat::IsMark(std::string_view piece) const {
  return std::ranges::count(layout_.tokens, piece) > 0;
}

std::unique_ptr<AnswerParser> MarkedFormat::NewParser(const ReplySyntax& syntax) const {
  return std::make_unique<MarkedParser>(syntax, *this);
}

std::string MarkedFormat::TextGrammar(GrammarWriter& writer) const {
  return writer.TextWithout(layout_.open);
}

Result<std::string> MarkedFormat::GrammarAfterOpen(const ReplyDemand& demand,
                                                   GrammarWriter& writer) const {
  return CallGrammar(demand, writer).map([&](const std::string& body) {
    std::string calls = writer.Rule(body);
    if (!layout_.again.empty() && !demand.single_call) {
      calls = fmt::format("{0} ({1} {0})*", calls, GbnfLiteral(layout_.next));
    }
    return writer.Rule(fmt::format("{} {} {} {}", layout_.has_loose_space ? R"(" "?)" : "",
                                   GbnfLiteral(layout_.first), calls, GbnfLiteral(layout_.close)));
  });
}

Result<std::string> MarkedFormat::CallsGrammar(const ReplyDemand& demand, const std::string& text,
                                               GrammarWriter& writer) const {
  return GrammarAfterOpen(demand, writer).map([&](const std::string& rest) {
    std::string calls = GbnfLiteral(layout_.open) + " " + rest;
    if (layout_.again.empty() && !demand.single_call) {
      calls = fmt::format("{0} ({1} {0})*", calls, GbnfLiteral(layout_.next));
    }
    const std::string loose = layout_.has_loose_line_breaks ? R"("\n"?)" : "";
    return writer.Rule(fmt::format("{} {} {}", text.empty() ? loose : text, calls, loose));
  });
}

// Any text may follow a call, or a model that began a new line would have to make another.
Result<std::vector<Trigger>> MarkedFormat::Triggers(const ReplyDemand& demand,
                                                    GrammarWriter& writer) const {
  return GrammarAfterOpen(demand, writer).map([&](const std::string& rest) {
    return std::vector<Trigger>{
        {.text = std::string(layout_.open),
         .rest = fmt::format("{0} ({1} {2} {0})* {1}", rest, TextGrammar(writer),
                             GbnfLiteral(layout_.open))}};
  });
}

void MarkedFormat::WriteCallsAsText(Json& variables,
                                    std::string (*call_text)(const Json& call)) const {
  const std::string open = fmt::format("{}{}", layout_.open, layout_.first);
  const std::string next = layout_.again.empty()
                               ? fmt::format("{}{}{}", layout_.close, layout_.next, open)
                               : std::string(layout_.next);
  for (Json& message : variables["messages"]) {
    if (!message.contains("tool_calls")) continue;
    std::string text = message.value("content", "");
    if (!text.empty()) text += layout_.gap;
    std::string_view before = open;
    for (const Json& call : message["tool_calls"]) {
      text += std::exchange(before, next);
      text += EscapeMarks(call_text(call));
    }
    text += layout_.close;
    message["content"] = std::move(text);
    message.erase("tool_calls");
  }
}

void ReplaceToolsWith(std::string_view text, Json& variables) {
  variables.erase("tools");
  Json& messages = variables["messages"];
  if (messages.empty() || messages.front()["role"] != "system") {
    messages.insert(messages.begin(), Json{{"role", "system"}, {"content", ""}});
  }
  auto& system = messages.front()["content"].get_ref<std::string&>();
  if (!system.empty()) system += "\n\n";
  system += text;
}

void ForEachOldCall(Json& variables, void (*change)(Json& call)) {
  for (Json& message : variables["messages"]) {
    if (!message.contains("tool_calls")) continue;
    for (Json& call : message["tool_calls"]) change(call);
  }
}

void FillInTools(Json& variables) {
  Json& tools = variables["tools"];
  if (tools.is_null()) tools = Json::array();
  for (Json& tool : tools) {
    Json& function = tool["function"];
    if (function["description"].is_null()) function["description"] = "";
    if (function["parameters"].is_null()) function["parameters"] = Json::object();
  }
}

}  // namespace kvkeep
