#include "server/text/spaced_json.h"

#include <nlohmann/json.hpp>

#include "server/text/json_repair.h"

namespace kvkeep {

std::string SpacedJson(const Json& value) {
  std::string spaced;
  JsonNesting nesting;
  for (const char byte : ToText(value)) {
    nesting.Add(byte);
    spaced += byte;
    if (!nesting.in_string() && (byte == ':' || byte == ',')) spaced += ' ';
  }
  return spaced;
}

}  // namespace kvkeep
