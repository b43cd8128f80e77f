// Reads the fields of a body that the gate acts on, as the server does. Errors are left in the
// body's status.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>

#include "lib/json/field.h"

namespace kvkeep {

// vLLM's `priority`, where lower goes first. OpenAI's `flex` tier is background work, so at
// least 1.
inline int32_t ReadPriority(const Field& body) {
  const auto priority =
      static_cast<int32_t>(body["priority"].Integer(INT32_MIN, INT32_MAX).value_or(0));
  return body["service_tier"].String(64) == "flex" ? std::max(priority, 1) : priority;
}

// Empty if there is none.
inline std::string ReadCacheSalt(const Field& body) {
  constexpr size_t kMaxSaltBytes = 1024;
  const std::optional<std::string> salt = body["cache_salt"].String(kMaxSaltBytes);
  if (salt == "") body["cache_salt"].Reject("must not be empty");
  return salt.value_or("");
}

}  // namespace kvkeep
