#include "server/api/anthropic/anthropic_tools.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <utility>

#include "server/api/shared_fields.h"

namespace kvkeep::anthropic {
namespace {

constexpr size_t kMaxInputExamples = 16384;

bool IsDeferred(const Field& tool) { return tool["defer_loading"].Bool().value_or(false); }

Json ReadDefinition(const Field& tool, std::set<std::string>& names) {
  if (tool["type"].String().value_or("custom") != "custom") {
    tool["type"].Reject("must be \"custom\"; the server has no tools of its own",
                        ErrorCode::kUnsupported);
  }
  Json function = {{"name", ReadToolName(tool["name"], names)}};
  std::optional<std::string> description = tool["description"].String();
  // Templates have no place of their own for these.
  for (const Field& example : tool["input_examples"].Items(kMaxInputExamples)) {
    if (const Json* input = example.Object()) {
      (description ? * description += '\n' : description.emplace()) +=
          "Example input: " + ToText(*input);
    }
  }
  if (description) function["description"] = std::move(*description);
  const Json* schema = tool["input_schema"].Required().Object();
  if (schema != nullptr) function["parameters"] = *schema;
  return {{"type", "function"}, {"function", std::move(function)}};
}

}  // namespace

ToolList::ToolList(std::vector<Field> tools) {
  // With none in the list, the model could not ask for the others.
  const bool defers = !std::ranges::all_of(tools, IsDeferred);
  std::set<std::string> names;
  for (Field& tool : tools) {
    Json definition = ReadDefinition(tool, names);
    std::string& unseen = unseen_[tool["name"].String().value_or("")];
    if (IsDeferred(tool) && defers) {
      unseen = ToText(definition);
    } else {
      definitions_.push_back(std::move(definition));
      listed_.push_back(std::move(tool));
    }
  }
}

std::vector<Json> ToolList::TakeDefinitions() { return std::move(definitions_); }

// A tool can go while its reference stays in the history, as when its server is disconnected.
std::string ToolList::Load(const Field& name) {
  const std::string wanted = name.Required().String().value_or("");
  const auto found = unseen_.find(wanted);
  if (found == unseen_.end()) return "The tool " + wanted + " is not available.";
  if (found->second.empty()) return "You can call the tool " + wanted + ".";
  return "You can now call this tool too: " + std::exchange(found->second, {});
}

}  // namespace kvkeep::anthropic
