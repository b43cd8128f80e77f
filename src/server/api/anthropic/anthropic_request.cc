#include "server/api/anthropic/anthropic_request.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <utility>

#include "server/api/chat_request.h"
#include "server/api/unsupported_parameters.h"

namespace kvkeep {
namespace {

constexpr size_t kMaxContentBlocks = 16384;

void ReadCacheMark(const Field& marked, size_t messages, CacheMarks& marks) {
  const Field control = marked["cache_control"];
  if (!control.present()) return;
  if (control["type"].String() != "ephemeral") control["type"].Reject("must be \"ephemeral\"");
  const std::string ttl = control["ttl"].String().value_or("5m");
  if (ttl != "5m" && ttl != "1h") control["ttl"].Reject("must be 5m or 1h");
  marks.time = std::max(marks.time, std::chrono::minutes(ttl == "1h" ? 60 : 5));
  marks.messages = std::max(marks.messages, messages);
}

void ReadCacheMarksIn(const Field& content, size_t messages, CacheMarks& marks) {
  if (!content.is_array()) return;
  for (const Field& block : content.Items(kMaxContentBlocks)) {
    ReadCacheMark(block, messages, marks);
    ReadCacheMarksIn(block["content"], messages, marks);
  }
}

void AddLine(Json& text, const std::string& line) {
  if (text.is_null()) {
    text = "";
  } else {
    text.get_ref<std::string&>() += '\n';
  }
  text.get_ref<std::string&>() += line;
}

// Templates have no mark for a result that is an error, so it is said in words.
Json ReadToolResult(const Field& block) {
  const std::string prefix = block["is_error"].Bool().value_or(false) ? "Error: " : "";
  return {{"role", "tool"},
          {"content", prefix + ReadText(block["content"])},
          {"tool_call_id", block["tool_use_id"].Required().String().value_or("")}};
}

Json ReadToolUse(const Field& block) {
  const std::string id = block["id"].Required().String().value_or("");
  const std::string name = block["name"].Required().String().value_or("");
  const Json* input = block["input"].Required().Object();
  return TemplateCall(id, name, input != nullptr ? *input : Json());
}

// Each tool result is a message of its own, ahead of the text that came with it.
void AddTurn(const Field& turn, const ChatDialect& dialect, Json& messages) {
  const std::string role = turn["role"].Required().String().value_or("");
  if (role != "user" && role != "assistant" && role != "system") {
    turn["role"].Reject("must be user, assistant or system");
  }
  const Field content = turn["content"];
  if (!content.Required().is_array()) {
    return messages.push_back({{"role", role}, {"content", ReadText(content)}});
  }
  Json message = {{"role", role}, {"content", nullptr}};
  const size_t messages_before = messages.size();
  for (const Field& block : content.Items(kMaxContentBlocks)) {
    const std::optional<std::string> type = block["type"].Required().String();
    if (type == "text") {
      AddLine(message["content"], block["text"].Required().String().value_or(""));
    } else if (type == "thinking" && role == "assistant") {
      AddLine(message["reasoning_content"], block["thinking"].Required().String().value_or(""));
    } else if (type == "tool_use" && role == "assistant") {
      RequireTools(block, dialect);
      message["tool_calls"].push_back(ReadToolUse(block));
    } else if (type == "tool_result" && role == "user") {
      RequireTools(block, dialect);
      messages.push_back(ReadToolResult(block));
    } else if (type != "redacted_thinking") {
      block["type"].Reject(
          "must be text, a user's tool_result, or an assistant's thinking or tool_use",
          ErrorCode::kUnsupported);
    }
  }
  if (message["content"].is_null()) {
    if (messages.size() > messages_before) return;
    message["content"] = "";
  }
  messages.push_back(std::move(message));
}

Json ReadAnthropicTool(const Field& tool, ToolNames& names) {
  if (tool["type"].String().value_or("custom") != "custom") {
    tool["type"].Reject("must be \"custom\"; the server has no tools of its own",
                        ErrorCode::kUnsupported);
  }
  Json function = {{"name", ReadToolName(tool["name"], names)}};
  if (auto text = tool["description"].String()) function["description"] = std::move(*text);
  // Templates have no place of their own for these.
  for (const Field& example : tool["input_examples"].Items(kMaxContentBlocks)) {
    if (const Json* input = example.Object()) {
      AddLine(function["description"], "Example input: " + ToText(*input));
    }
  }
  if (const Json* schema = tool["input_schema"].Required().Object())
    function["parameters"] = *schema;
  return {{"type", "function"}, {"function", std::move(function)}};
}

// As with Anthropic, a model thinks only if it is asked to.
bool ReadThinking(const Field& thinking) {
  if (!thinking.present()) return false;
  const std::optional<std::string> type = thinking["type"].Required().String();
  if (type == "enabled" || type == "adaptive") return true;
  if (type != "disabled") thinking["type"].Reject("must be enabled, adaptive or disabled");
  return false;
}

// Only ever a hint, since agents send it unasked. Templates that read one know none above "high".
void ReadEffort(const Field& field, Json& variables) {
  if (!field.is_string()) return;
  std::string effort = field.String().value_or("");
  if (effort == "xhigh" || effort == "max") effort = "high";
  if (effort != "low" && effort != "medium" && effort != "high") return;
  variables["reasoning_effort"] = effort;
  variables[kEffortHintVariable] = effort;
}

}  // namespace

Json ReadAnthropicVariables(const Field& body, const PromptBuilder& prompts, CacheMarks& marks) {
  for (const char* key : {"container", "mcp_servers"}) {
    if (body[key].present() && !body[key].Equals("[]")) {
      body[key].Reject("is not supported", ErrorCode::kUnsupported);
    }
  }
  const ChatDialect& dialect = prompts.chat().dialect();
  Json messages = Json::array();
  if (const std::string system = ReadText(body["system"]); !system.empty()) {
    messages.push_back({{"role", "system"}, {"content", system}});
  }
  ReadCacheMarksIn(body["system"], messages.size(), marks);

  Json variables = {{"add_generation_prompt", true},
                    {"enable_thinking", ReadThinking(body["thinking"])}};
  ReadEffort(body["output_config"]["effort"], variables);
  ToolNames names;
  for (const Field& tool : ListTools(body, dialect)) {
    variables["tools"].push_back(ReadAnthropicTool(tool, names));
    ReadCacheMark(tool, messages.size(), marks);  // Templates put tools after the system's text.
  }
  for (const Field& turn : ListMessages(body)) {
    AddTurn(turn, dialect, messages);
    ReadCacheMarksIn(turn["content"], messages.size(), marks);
  }
  ReadCacheMark(body, messages.size(), marks);
  variables["messages"] = std::move(messages);
  FinishVariables(body, prompts, variables);
  return variables;
}

std::string TakePrefill(const Field& body, Json& variables) {
  Json& messages = variables["messages"];
  if (!body.status() || messages.back()["role"] != "assistant") return {};
  const Json& last = messages.back();
  if (messages.size() == 1 || last.contains("tool_calls") || last.contains("reasoning_content")) {
    body["messages"].Reject(
        "may end with the assistant's turn only if that follows another, and is all text");
    return {};
  }
  std::string prefill = last["content"];
  messages.erase(messages.size() - 1);
  return prefill;
}

ReplyDemand ReadAnthropicDemand(const Field& body) {
  using enum ReplyDemand::Calls;
  RejectOpenAiParameters(body);
  const Field choice = body["tool_choice"];
  ReplyDemand demand{.single_call = choice["disable_parallel_tool_use"].Bool().value_or(false)};
  for (const Field& format : {body["output_format"], body["output_config"]["format"]}) {
    if (!format.present()) continue;
    if (format["type"].String().value_or("json_schema") != "json_schema") {
      format["type"].Reject("must be \"json_schema\"");
    }
    demand.json = ReadSchema(format["schema"].Required(), /*strict=*/true);
  }
  for (const Field& tool : body["tools"].Items(kMaxTools)) {
    demand.tools[tool["name"].String().value_or("")] =
        ReadSchema(tool["input_schema"], tool["strict"].Bool().value_or(false));
  }
  const std::string type = choice["type"].String().value_or("auto");
  if (type == "tool") {
    ForceTool(choice["name"], demand);
  } else if (type == "any") {
    if (demand.tools.empty()) choice.Reject("needs 'tools'");
    demand.calls = kRequired;
  } else if (type == "auto") {
    demand.calls = demand.tools.empty() ? kNone : kAllowed;
  } else if (type != "none") {
    choice["type"].Reject("must be auto, any, tool or none");
  }
  return demand;
}

}  // namespace kvkeep
