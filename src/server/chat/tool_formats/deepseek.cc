// DeepSeek's formats. Both have their calls between <｜tool▁calls▁begin｜> and
// <｜tool▁calls▁end｜>.
//
//   V3.1:       <｜tool▁call▁begin｜>f<｜tool▁sep｜>{...}<｜tool▁call▁end｜>
//   V3 and R1:  <｜tool▁call▁begin｜>function<｜tool▁sep｜>f
//               ```json
//               {...}
//               ```<｜tool▁call▁end｜>
#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "server/chat/tool_formats/argument_grammar.h"
#include "server/chat/tool_formats/json_calls.h"
#include "server/chat/tool_formats/marked_format.h"
#include "server/text/spaced_json.h"

namespace kvkeep {
namespace {

constexpr std::string_view kDeepSeekOpen = "<｜tool▁calls▁begin｜>";
constexpr std::string_view kDeepSeekClose = "<｜tool▁calls▁end｜>";
constexpr std::string_view kDeepSeekCallOpen = "<｜tool▁call▁begin｜>";
constexpr std::string_view kDeepSeekCallClose = "<｜tool▁call▁end｜>";
constexpr std::string_view kDeepSeekSeparator = "<｜tool▁sep｜>";
constexpr std::string_view kDeepSeekFunction = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>";

CallLayout DeepSeekLayout(bool is_fenced) {
  return {.open = kDeepSeekOpen,
          .first = is_fenced ? kDeepSeekFunction : kDeepSeekCallOpen,
          .next = is_fenced
                      ? "\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>"
                      : "<｜tool▁call▁end｜><｜tool▁call▁begin｜>",
          .close = is_fenced ? "\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
                             : "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
          .again = is_fenced ? kDeepSeekFunction : kDeepSeekCallOpen,
          .ends = {kDeepSeekCallClose, kDeepSeekClose, is_fenced ? "```" : ""},
          .tokens = {kDeepSeekOpen, kDeepSeekClose, kDeepSeekCallOpen, kDeepSeekCallClose,
                     kDeepSeekSeparator}};
}

class DeepSeek final : public MarkedFormat {
 public:
  explicit DeepSeek(bool is_fenced)
      : MarkedFormat(DeepSeekLayout(is_fenced)),
        is_fenced_(is_fenced),
        after_name_(is_fenced ? "\n```json\n" : kDeepSeekSeparator) {}

  std::string_view name() const override { return is_fenced_ ? "deepseek_v3" : "deepseek_v31"; }

  // The first R1's template, which its distilled models have too, shows a call only in a message
  // whose content is null. Those models were not trained to make any.
  bool Detect(std::string_view source) const override {
    return Mentions(source, kDeepSeekOpen) && Mentions(source, "```json") == is_fenced_ &&
           !Mentions(source, "== 'assistant' and message['content'] is none");
  }

  // DeepSeek leaves the tools to the system's text.
  void PrepareChat(Json& variables, const TemplateGaps& gaps) const override {
    if (!gaps.tools || !variables.contains("tools")) return;
    std::string text = "## Tools\nThese tools are yours to call:\n";
    for (const Json& tool : variables["tools"]) {
      const Json& function = tool["function"];
      const Json description = function.value("description", Json());
      text +=
          fmt::format("\n### {}\nDescription: {}\n\nParameters: {}\n", function.value("name", ""),
                      description.is_string() ? description.get<std::string>() : "",
                      SpacedJson(function.value("parameters", Json::object())));
    }
    text += fmt::format(
        "\nWrite calls in exactly this form, with arguments that are JSON and fit "
        "the tool's parameters:\n{0}{1}first_tool{2}{{...}}{3}second_tool{2}{{...}}{4}",
        layout().open, layout().first, after_name_, layout().next, layout().close);
    ReplaceToolsWith(text, variables);
  }

  // Its own templates take an old call's arguments as text.
  void AdaptChat(Json& variables) const override {
    ForEachOldCall(variables, [](Json& call) {
      Json& arguments = call["function"]["arguments"];
      if (!arguments.is_string()) arguments = SpacedJson(arguments);
    });
  }

  std::unique_ptr<CallReader> NewReader(const ReplySyntax& /*syntax*/) const override {
    return std::make_unique<NamedJsonCall>(after_name_);
  }

 private:
  Result<std::string> CallGrammar(const ReplyDemand& demand, GrammarWriter& writer) const override {
    return NameAndArgumentsGrammar(demand, GbnfLiteral(after_name_), kJsonArguments, writer);
  }

  const bool is_fenced_;
  const std::string_view after_name_;
};

}  // namespace

const ToolFormat& DeepSeekV3Format() {
  static const DeepSeek kFormat(/*is_fenced=*/true);
  return kFormat;
}

const ToolFormat& DeepSeekV31Format() {
  static const DeepSeek kFormat(/*is_fenced=*/false);
  return kFormat;
}

}  // namespace kvkeep
