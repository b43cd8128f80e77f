// The values of `format`: those of JSON Schema, and those that pydantic adds.
#pragma once

#include <string_view>

#include "server/grammar/automaton.h"

namespace kvkeep {

// Names of our own, for what the keywords beside a format say of it.
inline constexpr std::string_view kWebUrlFormat = "http-url";
inline constexpr std::string_view kShortHostFormat = "hostname-short";
inline constexpr std::string_view kUnpaddedBase64UrlFormat = "base64url-unpadded";

// Accepts the usual values of a format, and none that is not valid. Null if it is not known. Each
// is built once, and lasts as long as the program.
const Automaton* TextOfFormat(std::string_view format);

}  // namespace kvkeep
