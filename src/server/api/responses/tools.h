// A request's tools. A model knows only functions in one list, so a custom tool is shown to it as a
// function of one string, and a namespace's name goes ahead of those of its tools.
#pragma once

#include <list>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "server/api/shared_fields.h"

namespace kvkeep::responses {

inline constexpr const char* kCustomParameter = "input";

// What the model calls a tool. `group` is its namespace, or empty.
std::string FunctionName(std::string_view group, std::string_view name);

// What the client calls it.
struct ClientTool {
  std::string group;
  std::string name;
  bool is_custom = false;
};

using ClientTools = std::map<std::string, ClientTool>;  // By the model's name.

struct Tools {
  std::vector<Json> functions;  // For the template.
  ClientTools by_function;
  std::map<std::string, JsonSchema> parameters;  // They borrow from the body and the next.
  std::list<Json> custom_schemas;
  Json offered = Json::array();  // As they were sent, but for those that are left out.
};

// Errors are left in the body's status.
Tools ReadTools(const Field& body);
// It borrows from the body and from `tools`.
ReplyDemand ReadDemand(const Field& body, const Tools& tools);

}  // namespace kvkeep::responses
