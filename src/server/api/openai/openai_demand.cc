#include "server/api/openai/openai_demand.h"

#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <utility>

#include "server/api/chat_request.h"

namespace kvkeep {
namespace {

const Json kNoParameters = {{"type", "object"}, {"properties", Json::object()}};

std::optional<JsonSchema> ReadResponseFormat(const Field& format) {
  if (!format.present()) return std::nullopt;
  const std::optional<std::string> type = format["type"].Required().String();
  if (type == "text") return std::nullopt;
  if (type == "json_object") return ReadSchema(format["schema"], /*strict=*/false);
  if (type != "json_schema") format["type"].Reject("must be text, json_object or json_schema");
  const Field given = format["json_schema"];
  return ReadSchema(given.Required()["schema"], given["strict"].Bool().value_or(false));
}

void ReadCallMode(const Field& field, ReplyDemand& demand) {
  using enum ReplyDemand::Calls;
  const std::string mode = field.String().value_or("auto");
  if (mode == "required") {
    if (demand.tools.empty()) field.Reject("needs 'tools'", ErrorCode::kUnsupported);
    demand.calls = kRequired;
  } else if (mode == "auto") {
    demand.calls = demand.tools.empty() ? kNone : kAllowed;
  } else if (mode != "none") {
    field.Reject("must be auto, none or required");
  }
}

// The prompt still lists every tool, so its prefix stays cached.
void ReadAllowedTools(const Field& allowed, ReplyDemand& demand) {
  const auto all = std::exchange(demand.tools, {});
  for (const Field& tool : allowed["tools"].Required().Items(kMaxTools)) {
    const Field name = tool["function"]["name"];
    const auto found = all.find(name.Required().String().value_or(""));
    if (found == all.end()) return name.Reject("is not the name of one of 'tools'");
    demand.tools.insert(*found);
  }
  if (demand.tools.empty()) allowed["tools"].Reject("must not be empty");
  demand.only_these_tools = true;
  ReadCallMode(allowed["mode"], demand);
}

}  // namespace

ReplyDemand ReadOpenAiDemand(const Field& body) {
  ReplyDemand demand{.single_call = !body["parallel_tool_calls"].Bool().value_or(true),
                     .json = ReadResponseFormat(body["response_format"])};
  for (const Field& tool : body["tools"].Items(kMaxTools)) {
    const Field function = tool["function"];
    JsonSchema& parameters = demand.tools[function["name"].String().value_or("")];
    parameters = ReadSchema(function["parameters"], function["strict"].Bool().value_or(false));
    if (parameters.schema == nullptr) parameters.schema = &kNoParameters;
  }
  const Field choice = body["tool_choice"];
  if (!choice.is_object()) {
    ReadCallMode(choice, demand);
  } else if (choice["type"].Required().String() == "allowed_tools") {
    ReadAllowedTools(choice["allowed_tools"], demand);
  } else {
    ForceTool(choice["function"]["name"], demand);
  }
  return demand;
}

}  // namespace kvkeep
