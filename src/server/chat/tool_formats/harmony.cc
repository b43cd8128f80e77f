// gpt-oss's format. A reply is a run of messages, each with a header that names its channel. The
// prompt ends with the first <|start|>assistant, and <|return|> or <|call|> ends the reply.
//
//   <|channel|>analysis<|message|>REASONING<|end|>
//   <|start|>assistant<|channel|>commentary<|message|>TEXT BEFORE A CALL<|end|>
//   <|start|>assistant<|channel|>commentary to=functions.f
//   <|constrain|>json<|message|>{...}<|call|>
//   <|start|>assistant<|channel|>final<|message|>TEXT<|return|>
//
// The recipient may also come before the channel, which is where the template writes it.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <utility>

#include "lib/base/strings.h"
#include "server/chat/chat_dialect.h"
#include "server/chat/tool_formats/argument_grammar.h"
#include "server/chat/tool_formats/json_calls.h"
#include "server/chat/tool_formats/marked_format.h"

namespace kvkeep {
namespace {

constexpr std::string_view kHarmonyStart = "<|start|>";
constexpr std::string_view kHarmonyChannel = "<|channel|>";
constexpr std::string_view kHarmonyMessage = "<|message|>";
constexpr std::string_view kHarmonyEnd = "<|end|>";
constexpr std::string_view kHarmonyNext = "<|end|><|start|>assistant";
constexpr std::string_view kHarmonyFinal = "<|channel|>final<|message|>";
constexpr std::string_view kHarmonyRecipient = "to=";
constexpr std::string_view kHarmonyNamespace = "functions.";

// Empty if the header has no recipient.
std::string_view ToolInHeader(std::string_view header) {
  const size_t at = header.find(kHarmonyRecipient);
  if (at == std::string_view::npos) return {};
  std::string_view name = header.substr(at + kHarmonyRecipient.size());
  name = Trim(name.substr(0, name.find("<|")));
  if (name.ends_with(" json") || name.ends_with(" code")) name = name.substr(0, name.rfind(' '));
  return name.substr(name.starts_with(kHarmonyNamespace) ? kHarmonyNamespace.size() : 0);
}

// Takes the headers out, so that no stop string is sought in them. Of a call's it leaves
// <|channel|>NAME<|message|> in the answer, for the tool format's parser.
class ChannelParser final : public ReasoningParser {
 public:
  explicit ChannelParser(const ReplySyntax& syntax)
      : takes_calls_(syntax.tool_format == &HarmonyFormat()),
        in_header_(syntax.reasoning != ReplySyntax::Reasoning::kNone) {}

  // A header that was cut short says nothing to the client.
  void Flush() override {
    if (in_header_ && IsHeader()) return;
    AppendSpan(spans_, kind_, std::exchange(held_, {}));
  }

  bool is_open() const override { return !in_header_ && kind_ == ReplySpan::Kind::kReasoning; }

 private:
  void Add(char byte) override {
    held_ += byte;
    if (in_header_) return ReadHeader();
    // Models sometimes begin a header without ending the last message.
    constexpr std::array kMarks = {kHarmonyEnd, kHarmonyStart, kHarmonyChannel};
    const auto may_be = [&](std::string_view mark) { return mark.starts_with(held_); };
    while (std::ranges::none_of(kMarks, may_be)) {
      AppendSpan(spans_, kind_, held_.substr(0, 1));
      held_.erase(0, 1);
    }
    if (std::ranges::count(kMarks, held_) == 0) return;
    if (held_ == kHarmonyEnd) held_.clear();
    in_header_ = true;
    kind_ = ReplySpan::Kind::kText;
  }

  // Whether what is held has begun as one. If `or_may_be`, a part of that beginning will do.
  bool IsHeader(bool or_may_be = false) const {
    const std::string_view text = Trim(held_);
    return std::ranges::any_of(
        std::array{kHarmonyStart, kHarmonyChannel, kHarmonyMessage, kHarmonyRecipient},
        [&](std::string_view start) {
          return text.starts_with(start) || (or_may_be && start.starts_with(text));
        });
  }

  void ReadHeader() {
    if (!IsHeader(/*or_may_be=*/true) || held_.size() > kMaxCallNameBytes) {
      in_header_ = false;
      const std::string rest = held_.substr(1);
      held_.resize(1);
      Flush();
      return Append(rest);
    }
    if (!held_.ends_with(kHarmonyMessage)) return;
    const std::string header = std::exchange(held_, {});
    in_header_ = false;
    if (const std::string_view tool = ToolInHeader(header); takes_calls_ && !tool.empty()) {
      AppendSpan(spans_, kind_, fmt::format("{}{}{}", kHarmonyChannel, tool, kHarmonyMessage));
    } else if (Mentions(header, "<|channel|>analysis")) {
      kind_ = ReplySpan::Kind::kReasoning;
    }
  }

  const bool takes_calls_;
  bool in_header_;
  ReplySpan::Kind kind_ = ReplySpan::Kind::kText;  // Of the message, and text in a header.
  std::string held_;  // The header so far, or what may be the start of a mark.
};

std::string HarmonyText(GrammarWriter& writer) { return writer.TextWithout("<|"); }

class Channels final : public ReasoningFormat {
 public:
  bool Detect(std::string_view source) const override {
    return Mentions(source, kHarmonyChannel) && Mentions(source, kHarmonyMessage);
  }

  // llama.cpp lets only <|return|> and <|call|> end a reply, if the vocabulary has both.
  bool IsMark(std::string_view piece) const override {
    return piece == kHarmonyStart || piece == kHarmonyChannel || piece == kHarmonyMessage ||
           piece == kHarmonyEnd || piece == "<|constrain|>";
  }
  bool MarksTurns() const override { return true; }

  // The template has one place for what precedes a call, and drops it after the final answer.
  void PrepareMessage(Json& message) const override {
    std::string thinking = message.value("reasoning_content", "");
    if (const std::string text = message.value("content", "");
        message.contains("tool_calls") && !text.empty()) {
      thinking += (thinking.empty() ? "" : "\n\n") + text;
      message["content"] = "";
    }
    if (!thinking.empty()) message["thinking"] = std::move(thinking);
  }

  // Unless the prompt has the answer's header, the reply begins with one, and so has no prefill.
  ReplySyntax::Reasoning After(std::string_view prompt) const override {
    using enum ReplySyntax::Reasoning;
    return prompt.ends_with(kHarmonyFinal) ? kNone : kOpenedByPrompt;
  }

  // Content is the answer, and can hold no header of its own.
  ReplySyntax::Reasoning AfterBegun(std::string_view /*prompt*/,
                                    std::string_view /*begun*/) const override {
    return ReplySyntax::Reasoning::kNone;
  }

  std::string End(const ReplySyntax& syntax) const override {
    return fmt::format("{}{}", kHarmonyNext, syntax.tool_names.empty() ? kHarmonyFinal : "");
  }

  std::unique_ptr<ReasoningParser> NewParser(const ReplySyntax& syntax) const override {
    return std::make_unique<ChannelParser>(syntax);
  }

  std::string ReasoningGrammar(const ReplySyntax& /*syntax*/,
                               GrammarWriter& writer) const override {
    return fmt::format(R"(("<|channel|>analysis<|message|>" {} {})?)", HarmonyText(writer),
                       GbnfLiteral(kHarmonyNext));
  }

  std::string AnswerHeadGrammar() const override {
    return R"("<|channel|>final" " <|constrain|>json"? "<|message|>")";
  }
};

// Its layout is what ChannelParser leaves, and not what the model writes, so it has grammars of its
// own. A reply has one call at most.
class Harmony final : public MarkedFormat {
 public:
  Harmony() : MarkedFormat({.open = kHarmonyChannel}) {}

  std::string_view name() const override { return "openai"; }
  bool Detect(std::string_view source) const override { return HarmonyChannels().Detect(source); }

  void PrepareChat(Json& variables, const TemplateGaps& /*gaps*/) const override {
    variables["messages"] = OneCallAtATime(variables["messages"]);
  }

  // The template joins the default of a choice to its text, and so needs a string.
  void AdaptChat(Json& variables) const override {
    FillInTools(variables);
    for (Json& tool : variables["tools"]) {
      Json& parameters = tool["function"]["parameters"];
      if (!parameters.contains("properties")) continue;
      for (Json& schema : parameters["properties"]) {
        const bool is_choice = schema.contains("enum") || schema.contains("oneOf");
        if (is_choice && schema.contains("default") && !schema["default"].is_string()) {
          schema["default"] = ToText(schema["default"]);
        }
      }
    }
  }

  std::unique_ptr<CallReader> NewReader(const ReplySyntax& /*syntax*/) const override {
    return std::make_unique<NamedJsonCall>(kHarmonyMessage);
  }

  std::string TextGrammar(GrammarWriter& writer) const override { return HarmonyText(writer); }

  Result<std::string> CallsGrammar(const ReplyDemand& demand, const std::string& text,
                                   GrammarWriter& writer) const override {
    return CallGrammar(demand, writer).map([&](const std::string& call) {
      const std::string preamble =
          text.empty() ? ""
                       : fmt::format(R"(("<|channel|>commentary<|message|>" {} {})?)", text,
                                     GbnfLiteral(kHarmonyNext));
      return writer.Rule(fmt::format(R"({} "<|channel|>commentary"? " to=" {})", preamble, call));
    });
  }

  Result<std::vector<Trigger>> Triggers(const ReplyDemand& demand,
                                        GrammarWriter& writer) const override {
    return CallGrammar(demand, writer).map([](const std::string& call) {
      return std::vector<Trigger>{{"<|channel|>commentary to=", call},
                                  {"<|channel|>analysis to=", call},
                                  {"<|start|>assistant to=", call},
                                  {"to=", call, /*leads=*/true}};
    });
  }

 private:
  // From the recipient on.
  Result<std::string> CallGrammar(const ReplyDemand& demand, GrammarWriter& writer) const override {
    constexpr std::string_view kRestOfHeader =
        R"("<|channel|>commentary"? ((" " | " "? "<|constrain|>") "json")? "<|message|>")";
    return NameAndArgumentsGrammar(demand, kRestOfHeader, kJsonArguments, writer)
        .map([](const std::string& call) { return GbnfLiteral(kHarmonyNamespace) + " " + call; });
  }
};

}  // namespace

const ReasoningFormat& HarmonyChannels() {
  static const Channels kFormat;
  return kFormat;
}

const ToolFormat& HarmonyFormat() {
  static const Harmony kFormat;
  return kFormat;
}

}  // namespace kvkeep
