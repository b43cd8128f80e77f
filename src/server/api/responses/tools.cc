#include "server/api/responses/tools.h"

#include <fmt/format.h>

#include <optional>
#include <set>
#include <utility>

#include "server/grammar/lark.h"
#include "server/grammar/regex.h"

namespace kvkeep::responses {
namespace {

// Agents offer these unasked. They hold nothing of the client's, so to leave one out is the same as
// a model that does not choose it. No search for tools is needed, since the model sees them all.
bool IsLeftOut(std::string_view type) {
  return type.starts_with("web_search") || type == "image_generation" || type == "tool_search";
}

Json OneString(Json text) {
  return {{"type", "object"},
          {"properties", {{kCustomParameter, std::move(text)}}},
          {"required", Json::array({kCustomParameter})}};
}

// Sets the parameters that the model reads, and returns those that its call is held to. It reads a
// Lark grammar as it was written, since the pattern of one is hard to follow.
JsonSchema AddCustomSchema(const Field& format, Json& function, Tools& tools) {
  Json shown = {{"type", "string"}};
  Json held = shown;
  const std::string type = format["type"].String().value_or("text");
  if (type == "grammar") {
    const std::optional<std::string> syntax = format["syntax"].Required().String();
    const std::string definition = format["definition"].Required().String().value_or("");
    const bool is_lark = syntax == "lark";
    if (!is_lark && syntax != "regex") format["syntax"].Reject("must be lark or regex");
    const Result<std::string> pattern =
        is_lark ? PatternOfLark(definition).and_then(AnchoredPattern) : AnchoredPattern(definition);
    if (!pattern) format["definition"].Reject(pattern.error().message, pattern.error().code);
    held["pattern"] = pattern.value_or("");
    if (is_lark) {
      shown["description"] = "Text that follows this Lark grammar:\n" + definition;
    } else {
      shown = held;
    }
  } else if (type != "text") {
    format["type"].Reject("must be text or grammar");
  }
  function["parameters"] = OneString(std::move(shown));
  return {.schema = &tools.custom_schemas.emplace_back(OneString(std::move(held))),
          .path = format.path(),
          .strict = type == "grammar"};
}

void AddFunction(const Field& tool, const std::string& group, const std::string& preface,
                 Tools& tools) {
  const std::optional<std::string> type = tool["type"].Required().String();
  if (type != "function" && type != "custom") {
    return tool["type"].Reject(
        "must be function, custom, or a namespace of those; the server has no tools of its own",
        ErrorCode::kUnsupported);
  }
  std::set<std::string> no_others;  // Two namespaces may have the same name in them.
  const ClientTool own{group, ReadToolName(tool["name"], no_others), type == "custom"};
  const std::string name = FunctionName(group, own.name);
  if (!tools.by_function.emplace(name, own).second) {
    tool["name"].Reject("is the name of an earlier tool");
  }
  if (tools.by_function.size() > kMaxTools) {
    tool.Reject(fmt::format("is over the limit of {} tools", kMaxTools));
  }
  Json function = {{"name", name}};
  std::optional<std::string> description = tool["description"].String();
  if (!preface.empty()) description = description ? preface + "\n\n" + *description : preface;
  if (description) function["description"] = std::move(*description);
  JsonSchema& parameters = tools.parameters[name] =
      own.is_custom ? AddCustomSchema(tool["format"], function, tools)
                    : ReadSchema(tool["parameters"], tool["strict"].Bool().value_or(false));
  if (parameters.schema == nullptr) {
    parameters.schema = &kNoParameters;
  } else if (!own.is_custom) {
    function["parameters"] = *parameters.schema;
  }
  tools.functions.push_back({{"type", "function"}, {"function", std::move(function)}});
}

// Templates have no place for a namespace's description, so it begins that of its first tool.
void AddNamespace(const Field& group, Tools& tools) {
  std::set<std::string> no_others;
  const std::string name = ReadToolName(group["name"], no_others);
  std::string preface = group["description"].String().value_or("");
  for (const Field& tool : group["tools"].Required().Items(kMaxTools)) {
    AddFunction(tool, name, std::exchange(preface, {}), tools);
    if (!group.status()) break;
  }
}

// Adds the tool that a part of `tool_choice` names.
void Choose(const Field& choice, const Tools& tools, ReplyDemand& demand) {
  const std::optional<std::string> type = choice["type"].Required().String();
  if (type != "function" && type != "custom") {
    return choice["type"].Reject("must be function or custom; the server has no tools of its own",
                                 ErrorCode::kUnsupported);
  }
  const auto found = tools.parameters.find(FunctionName(
      choice["namespace"].String().value_or(""), choice["name"].Required().String().value_or("")));
  if (found == tools.parameters.end()) {
    return choice["name"].Reject("is not the name of one of 'tools'");
  }
  demand.tools.insert(*found);
}

std::optional<JsonSchema> ReadTextFormat(const Field& format) {
  if (!format.present()) return std::nullopt;
  const std::optional<std::string> type = format["type"].Required().String();
  if (type == "text") return std::nullopt;
  if (type == "json_object") return ReadSchema(format["schema"], /*strict=*/false);
  if (type != "json_schema") format["type"].Reject("must be text, json_object or json_schema");
  return ReadSchema(format["schema"].Required(), format["strict"].Bool().value_or(false));
}

}  // namespace

std::string FunctionName(std::string_view group, std::string_view name) {
  return fmt::format("{}{}{}", group, group.empty() || group.ends_with("__") ? "" : "__", name);
}

Tools ReadTools(const Field& body) {
  Tools tools;
  for (const Field& tool : ListTools(body)) {
    const std::string type = tool["type"].Required().String().value_or("");
    if (IsLeftOut(type)) continue;
    type == "namespace" ? AddNamespace(tool, tools) : AddFunction(tool, "", "", tools);
    if (!body.status()) break;
    tools.offered.push_back(*tool.json());
  }
  return tools;
}

// The prompt lists every tool whatever the choice, so its prefix stays cached.
ReplyDemand ReadDemand(const Field& body, const Tools& tools) {
  ReplyDemand demand{.single_call = !body["parallel_tool_calls"].Bool().value_or(true),
                     .json = ReadTextFormat(body["text"]["format"])};
  const Field choice = body["tool_choice"];
  if (!choice.is_object()) {
    demand.tools = tools.parameters;
    ReadCallMode(choice, demand);
  } else if (choice["type"].String() == "allowed_tools") {
    const std::vector<Field> allowed = choice["tools"].Required().Items(kMaxTools);
    if (allowed.empty()) choice["tools"].Reject("must not be empty");
    for (const Field& tool : allowed) Choose(tool, tools, demand);
    demand.only_these_tools = true;
    ReadCallMode(choice["mode"], demand);
  } else {
    Choose(choice, tools, demand);
    demand.calls = ReplyDemand::Calls::kRequired;
    demand.single_call = true;
  }
  return demand;
}

}  // namespace kvkeep::responses
