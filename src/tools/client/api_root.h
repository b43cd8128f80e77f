// Where an OpenAI-compatible server's routes begin.
#pragma once

#include <string>
#include <string_view>

#include "kvkeep/result.h"

namespace kvkeep {

// The root of the API, such as `http://host:8000/v1`, from a URL as people type it. One that holds
// credentials is refused, with the advice to use `key_flag`.
Result<std::string> ApiRoot(std::string_view url, std::string_view key_flag);

}  // namespace kvkeep
