// JSON to and from text, within limits that make any input safe to parse.
#pragma once

#include <cstddef>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "kvkeep/result.h"

namespace kvkeep {

// Keys keep their order, because a template may render them into a prompt.
using Json = nlohmann::ordered_json;

inline constexpr size_t kMaxJsonDepth = 64;
inline constexpr size_t kMaxJsonValues = 2'000'000;

// Takes linear time. Of two equal keys the last value counts. An error begins with `subject`.
Result<Json> ParseJson(std::string_view text, std::string_view subject = "The body");

// On one line, and valid UTF-8 whatever the strings hold.
std::string ToText(const Json& value);
// The same over many lines, each with its line end, as commands print it.
std::string ToIndentedText(const Json& value);

// For callers that include the whole of nlohmann/json.hpp.
template <typename T, typename Value = Json>
Value OrNull(const std::optional<T>& value) {
  return value ? Value(*value) : Value();
}

}  // namespace kvkeep
