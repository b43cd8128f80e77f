#include "server/api/openai/openai_chat.h"

#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "lib/base/strings.h"
#include "server/api/chat_request.h"

namespace kvkeep {
namespace {

std::string ReadRole(const Field& field, const ChatDialect& dialect) {
  std::string role = field.Required().String().value_or("");
  if (role == "developer") return "system";  // OpenAI's newer name, which few templates know.
  if (role == "tool") {
    RequireTools(field, dialect);
  } else if (role == "function") {
    field.Reject("is not supported as 'function'; use 'tool'", ErrorCode::kUnsupported);
  } else if (role != "system" && role != "user" && role != "assistant") {
    field.Reject("must be system, developer, user, assistant or tool");
  }
  return role;
}

// Templates expect an object. A model can have written what is not one, and that stays text.
Json ReadArguments(const Field& arguments) {
  if (arguments.is_object()) return *arguments.json();
  const std::string text = arguments.String().value_or("");
  if (Trim(text).empty()) return Json::object();
  Result<Json> parsed = ParseJson(text);
  return parsed && parsed->is_object() ? std::move(*parsed) : Json(text);
}

Json ReadMessage(const Field& field, const ChatDialect& dialect) {
  const std::string role = ReadRole(field.Required()["role"], dialect);
  for (const char* key : {"function_call", "audio"}) {
    if (field[key].present() && !field[key].Equals("[]")) {
      field[key].Reject("is not supported", ErrorCode::kUnsupported);
    }
  }
  if (role != "assistant") field["content"].Required();
  Json message = {{"role", role}, {"content", ReadText(field["content"])}};
  if (field["reasoning"].is_string()) message["reasoning_content"] = *field["reasoning"].json();
  for (const char* key : {"name", "reasoning_content", "tool_call_id"}) {
    if (auto text = field[key].String()) message[key] = std::move(*text);
  }
  const Field calls = field["tool_calls"];
  for (const Field& call : calls.Items(kMaxTools)) {
    RequireTools(calls, dialect);
    if (role != "assistant") calls.Reject("can only be an assistant's");
    const Field function = call["function"];
    std::string name = function.Required()["name"].Required().String().value_or("");
    message["tool_calls"].push_back(
        TemplateCall(call["id"].String().value_or(""), name, ReadArguments(function["arguments"])));
  }
  return message;
}

// The template gets a tool as it was sent. Only `cache_control` goes, since clients move it about.
Json ReadTool(const Field& tool, ToolNames& names) {
  if (tool["type"].Required().String() != "function") {
    tool["type"].Reject("must be \"function\"", ErrorCode::kUnsupported);
  }
  const Field function = tool["function"];
  ReadToolName(function.Required()["name"], names);
  function["description"].String();
  function["parameters"].Object();
  if (!tool.status()) return {};
  Json copy = *tool.json();
  copy.erase("cache_control");
  return copy;
}

void ReadReasoningEffort(const Field& field, const ChatDialect& dialect, Json& variables) {
  const std::optional<std::string> effort = field.String(32);
  if (!effort) return;
  if (!dialect.takes_effort) {
    field.Reject("is not supported by the chat template", ErrorCode::kUnsupported);
  }
  variables["reasoning_effort"] = *effort;
  variables["enable_thinking"] = effort != "none";
}

}  // namespace

Json ReadChatVariables(const Field& body, const PromptBuilder& prompts) {
  const ChatDialect& dialect = prompts.chat().dialect();
  Json variables = {{"add_generation_prompt", body["add_generation_prompt"].Bool().value_or(true)}};
  ReadReasoningEffort(body["reasoning_effort"], dialect, variables);
  for (const Field& message : ListMessages(body)) {
    variables["messages"].push_back(ReadMessage(message, dialect));
  }
  ToolNames names;
  for (const Field& tool : ListTools(body, dialect)) {
    variables["tools"].push_back(ReadTool(tool, names));
  }
  FinishVariables(body, prompts, variables);
  return variables;
}

Result<std::vector<Token>> ReadChatPrompt(const Field& body, const PromptBuilder& prompts) {
  const bool add_special = ReadAddSpecialToChat(body);
  const Json variables = ReadChatVariables(body, prompts);
  return body.status().and_then([&] { return prompts.FromChat(variables, add_special); });
}

}  // namespace kvkeep
