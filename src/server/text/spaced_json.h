#pragma once

#include <string>

#include "lib/json/json.h"

namespace kvkeep {

// On one line, with a space after each colon and comma. That is how a template's `tojson` writes a
// value, and the one spelling that grammars allow.
std::string SpacedJson(const Json& value);

}  // namespace kvkeep
