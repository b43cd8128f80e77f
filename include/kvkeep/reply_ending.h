// What a reply says of when its conversation will come back. Eviction learns from it.
#pragma once

#include <cstdint>

namespace kvkeep {

enum class ReplyEnding : uint8_t {
  kUnknown,
  kToolCall,  // The client will run a tool, and send its result.
};

}  // namespace kvkeep
