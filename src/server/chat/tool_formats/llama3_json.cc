// Llama 3's format. A call is the start of the reply, perhaps after a tag:
//
//   <|python_tag|>{"name": "f", "parameters": {...}}
#include <fmt/format.h>

#include <array>
#include <nlohmann/json.hpp>

#include "server/chat/chat_dialect.h"
#include "server/chat/tool_formats/argument_grammar.h"
#include "server/chat/tool_formats/json_calls.h"

namespace kvkeep {
namespace {

constexpr std::string_view kPythonTag = "<|python_tag|>";
constexpr std::array<std::string_view, 4> kFirstKeys = {R"("name")", R"("type")", R"("arguments")",
                                                        R"("parameters")"};

class Llama3JsonParser final : public CallsParser {
 public:
  using CallsParser::CallsParser;

 private:
  void AddBeforeText(char byte) override {
    if (HoldSpace(byte, /*separators=*/";,")) return;
    if (mark_.empty() && byte == '{') {
      // No mark tells a call from an answer in JSON, so only the tool's name and the keys can.
      OpenCall(std::make_unique<JsonCall>(JsonCall::Rules{
          .tool_names = &syntax_.tool_names,
          .first_keys = kFirstKeys,
          .needs_no_arguments = [](const Json& call) { return call.size() == 1; }}));
      return Append("{");
    }
    mark_ += byte;
    if (mark_ == kPythonTag) return DropHeld();
    if (!kPythonTag.starts_with(mark_)) RereadAsText();
  }
};

class Llama3Json final : public ToolFormat {
 public:
  std::string_view name() const override { return "llama3_json"; }

  // `ipython` is its role for a tool's result.
  bool Detect(std::string_view source) const override {
    return Mentions(source, "tools") && !Mentions(source, "<function=") &&
           (Mentions(source, kPythonTag) ||
            (Mentions(source, "ipython") && Mentions(source, "parameters")));
  }

  bool IsMark(std::string_view piece) const override { return piece == kPythonTag; }

  void AdaptChat(Json& variables) const override {
    variables["messages"] = OneCallAtATime(variables["messages"]);
  }

  std::unique_ptr<AnswerParser> NewParser(const ReplySyntax& syntax) const override {
    return std::make_unique<Llama3JsonParser>(syntax);
  }

  // Anything that opens neither an object nor a mark.
  std::string TextGrammar(GrammarWriter& writer) const override {
    const std::string others =
        GbnfClass(Complement({{'\t', '\n'}, {'\r', '\r'}, {' ', ' '}, {'<', '<'}, {'{', '{'}}));
    return writer.Rule(fmt::format(R"([ \t\r\n]* (({} | "<" [^|t]) .*)?)", others));
  }

  // Its templates take back one call in a message, and no text before it.
  Result<std::string> CallsGrammar(const ReplyDemand& demand, const std::string& /*text*/,
                                   GrammarWriter& writer) const override {
    return JsonCallGrammar(demand, "parameters", writer).map([&](const std::string& object) {
      return writer.Rule(GbnfLiteral(kPythonTag) + "? " + object);
    });
  }

  // Before its second key, the object could be an answer that has a name.
  Result<std::vector<Trigger>> Triggers(const ReplyDemand& demand,
                                        GrammarWriter& writer) const override {
    return ArgumentGrammars(demand, kJsonArguments, writer).map([&](const auto& arguments) {
      std::map<std::string, std::string> rests;
      for (const auto& [name, rule] : arguments) {
        rests[fmt::format(R"({{"name": "{}", "parameters":)", name)] =
            fmt::format(R"(" " {} "}}")", rule);
      }
      const std::string others = writer.Rule(fmt::format(R"(("; " {})*)", writer.OneOf(rests)));
      std::vector<Trigger> triggers;
      for (const auto& [head, rest] : rests) {
        for (const std::string_view tag : {std::string_view(), kPythonTag}) {
          triggers.push_back({.text = fmt::format("{}{}", tag, head),
                              .rest = fmt::format("{} {}", rest, others),
                              .leads = true});
        }
      }
      return triggers;
    });
  }
};

}  // namespace

const ToolFormat& Llama3JsonFormat() {
  static const Llama3Json kFormat;
  return kFormat;
}

}  // namespace kvkeep
