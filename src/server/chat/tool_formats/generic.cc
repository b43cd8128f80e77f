// The format for any model whose template has none that is known. It is the one that SmolLM2 was
// trained on, which other models follow from the example in the prompt:
//
//   <tool_call>[{"name": "f", "arguments": {...}}, {"name": "g", "arguments": {...}}]</tool_call>
//
// The template sees an ordinary chat. The tools end the system's text, calls are the assistant's
// text, and their results are the user's next turn.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/chat/tool_formats/json_calls.h"
#include "server/chat/tool_formats/marked_json_format.h"
#include "server/text/spaced_json.h"

namespace kvkeep {
namespace {

constexpr std::string_view kGenericToolPrompt = R"(You have access to the following tools:
<tools>{}</tools>

To call one or more tools, reply in this format, and with no other text:
<tool_call>[{{"name": "tool_name", "arguments": {{"argument_name": "value"}}}}]</tool_call>
Their results come in the next message. When you have what you need, answer in plain text.)";

// Without this, SmolLM2-1.7B makes the same calls again four times in five. It was not trained on
// results, and no wording that was tried had it tell a task that is done from one that is not.
constexpr std::string_view kAfterResults =
    "\n\nIf the task is complete, write the answer in full sentences.";

// Lines of its own would let a result pass for another, or for the user's words.
std::string ResultOnOneLine(const std::string& result) {
  return result.find_first_of("\n\r\v\f") == std::string::npos ? result : ToText(Json(result));
}

// A user's message that follows results joins their turn, since many templates need roles that
// alternate.
Json ResultsAsUserTurns(Json messages) {
  Json turns = Json::array();
  std::map<std::string, std::string> tools_by_call_id;
  for (auto next = messages.begin(); next != messages.end();) {
    std::vector<std::string> results;
    for (; next != messages.end() && (*next)["role"] == "tool"; ++next) {
      const auto tool = tools_by_call_id.find(next->value("tool_call_id", ""));
      results.push_back(fmt::format("The result of {} is: {}",
                                    tool == tools_by_call_id.end() ? "the call" : tool->second,
                                    ResultOnOneLine(next->value("content", ""))));
    }
    if (results.empty()) {
      for (const Json& call : next->value("tool_calls", Json::array())) {
        // Each result repeats the name, and an old call's has no limit.
        const auto& name = call["function"]["name"].get_ref<const std::string&>();
        if (name.size() <= kMaxCallNameBytes) tools_by_call_id[call.value("id", "")] = name;
      }
      turns.push_back(std::move(*next++));
      continue;
    }
    std::string text = fmt::format("{}{}", fmt::join(results, "\n"), kAfterResults);
    if (next != messages.end() && (*next)["role"] == "user") {
      text += "\n\n" + (next++)->value("content", "");
    }
    turns.push_back({{"role", "user"}, {"content", std::move(text)}});
  }
  return turns;
}

class GenericCalls final : public MarkedJsonFormat {
 public:
  GenericCalls()
      : MarkedJsonFormat({.open = "<tool_call>",
                          .first = "[",
                          .next = ", ",
                          .close = "]</tool_call>",
                          .again = ",",
                          .ends = {"]", "</tool_call>"},
                          .tokens = {"<tool_call>", "</tool_call>"}}) {}

  std::string_view name() const override { return "generic"; }
  bool Detect(std::string_view /*source*/) const override { return true; }

  void PrepareChat(Json& variables, const TemplateGaps& /*gaps*/) const override {
    variables["messages"] = ResultsAsUserTurns(std::move(variables["messages"]));
    WriteCallsAsText(variables, JsonCallText);
    if (!variables.contains("tools")) return;
    ReplaceToolsWith(fmt::format(kGenericToolPrompt, SpacedJson(variables["tools"])), variables);
  }
};

}  // namespace

const ToolFormat& GenericFormat() {
  static const GenericCalls kFormat;
  return kFormat;
}

}  // namespace kvkeep
