// Reads and hashes the JSON of a request that has been checked already. Repairs edit bodies, and
// findings name their fields, so these work on the body of any API as it was sent.
#pragma once

#include <cstdint>
#include <functional>
#include <nlohmann/json.hpp>
#include <string_view>

#include "lib/json/json.h"

namespace kvkeep::lint {

// Short names for texts and prefixes. They never leave the process, and a collision would only
// disturb an estimate.
inline uint64_t Chain(uint64_t parent, uint64_t value) {
  const uint64_t mixed = (parent ^ (parent >> 29)) * 0x9E3779B97F4A7C15 + value;
  return (mixed ^ (mixed >> 32)) * 0xD6E8FEB86659FD93;
}

inline uint64_t Chain(uint64_t parent, std::string_view bytes) {
  return Chain(parent, std::hash<std::string_view>()(bytes));
}

// Null if the member is absent, or `object` is no object.
inline const Json& Member(const Json& object, std::string_view key) {
  static const Json kAbsent;
  const auto member = object.find(key);
  return member == object.end() ? kAbsent : *member;
}

inline bool HasRole(const Json& message, const char* role) {
  return Member(message, "role") == role;
}

// The key of the list of turns, which the Responses API calls items.
inline const char* TurnsKey(const Json& body) {
  return Member(body, "messages").is_null() && Member(body, "prompt").is_null() ? "input"
                                                                                : "messages";
}

inline bool IsReply(const Json& message) {
  const Json& type = Member(message, "type");
  return HasRole(message, "assistant") || type == "reasoning" || type == "function_call" ||
         type == "custom_tool_call";
}

inline bool IsInstruction(const Json& message) {
  return HasRole(message, "system") || HasRole(message, "developer");
}

// Chat completions wrap a tool's name, description and schema, and the other APIs do not.
template <typename MaybeConstJson>
MaybeConstJson& FunctionOf(MaybeConstJson& tool) {
  // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): no caller passes a temporary.
  return Member(tool, "function").is_object() ? tool["function"] : tool;
}

// Equal for values that differ only in the order of their keys, or in members that are null.
inline uint64_t HashOf(const Json& value) {
  if (value.is_string()) return Chain(1, value.get_ref<const std::string&>());
  if (value.is_primitive()) return Chain(2, ToText(value));
  uint64_t hash = 3;
  if (value.is_array()) {
    for (const Json& item : value) hash = Chain(hash, HashOf(item));
    return hash;
  }
  for (const auto& [key, member] : value.get_ref<const Json::object_t&>()) {
    if (!member.is_null()) hash += Chain(HashOf(member), key);
  }
  return hash;
}

}  // namespace kvkeep::lint
