// The values that may be generated for a schema: some of those that are valid. Nodes refer to each
// other by their indices, and may do so in a circle. The root is first.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "lib/json/json.h"
#include "server/grammar/gbnf.h"
#include "server/grammar/schema_node.h"

namespace kvkeep {

struct ValueNode {
  // An object lists its properties, and a map does not. A choice with no parts has no value.
  enum class Kind { kChoice, kConstants, kString, kNumber, kArray, kObject, kMap };

  struct Property {
    std::string name;
    int32_t value = 0;
    bool required = false;
  };

  struct Member {
    int32_t key = -1;  // None in an array.
    int32_t value = 0;
    bool quotes_key = false;  // It is a number.
  };

  Kind kind = Kind::kChoice;
  std::string path;
  std::vector<int32_t> parts;          // Alternatives, or an array's first items.
  std::vector<Member> members;         // Any of which may repeat, in a map or after those items.
  std::vector<Property> properties;    // In the order in which they are written.
  std::vector<const Json*> constants;  // Borrowed.
  GbnfTerm term;                       // Of a string or a number.
  bool is_open = false;                // A string or a number that has only its type.
  CountRange counts;                   // Of items or properties.
  bool is_unique = false;              // No item comes twice.
  bool has_value = false;              // Known once the graph is whole.
};

using ValueGraph = std::vector<ValueNode>;

}  // namespace kvkeep
