// Reads a request's place in the queue.
#pragma once

#include <algorithm>
#include <cstdint>

#include "json/field.h"

namespace kvkeep {

// vLLM's `priority`, where lower goes first. OpenAI's `flex` tier is background work, so at
// least 1.
inline int32_t ReadPriority(const Field& body) {
  const auto priority =
      static_cast<int32_t>(body["priority"].Integer(INT32_MIN, INT32_MAX).value_or(0));
  return body["service_tier"].String(64) == "flex" ? std::max(priority, 1) : priority;
}

}  // namespace kvkeep
