// For names that people spell in many ways.
#pragma once

#include <string>
#include <string_view>

#include "lib/base/strings.h"

namespace kvkeep::plan {

// In lower case, with no spaces, hyphens or underscores.
inline std::string LooseName(std::string_view name) {
  std::string loose = ToLower(name);
  std::erase_if(loose, [](char letter) { return letter == ' ' || letter == '-' || letter == '_'; });
  return loose;
}

}  // namespace kvkeep::plan
