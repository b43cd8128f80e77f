// The rules for a schema's strings and numbers. Lengths, patterns and bounds become automata, whose
// intersection is written out. What cannot be enforced is refused in its node, and left out.
#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "server/grammar/gbnf.h"
#include "server/grammar/schema_node.h"

namespace kvkeep {

struct BoundKeyword {
  std::string_view name;
  bool is_upper;
  bool is_exclusive;
};

// pydantic writes the short ones for a bound on a union.
inline constexpr std::array<BoundKeyword, 8> kBoundKeywords = {{{"minimum", false, false},
                                                                {"ge", false, false},
                                                                {"exclusiveMinimum", false, true},
                                                                {"gt", false, true},
                                                                {"maximum", true, false},
                                                                {"le", true, false},
                                                                {"exclusiveMaximum", true, true},
                                                                {"lt", true, true}}};

// Draft 4 and OpenAPI 3.0 make a bound exclusive with a boolean beside it.
bool HasExclusiveFlag(const Json& schema, bool is_upper);

// Nothing if the nodes contradict each other. A node that contradicts itself is refused.
std::optional<GbnfTerm> StringRule(const SchemaNodes& nodes, Gbnf& gbnf, WorkBudget& budget);
std::optional<GbnfTerm> NumberRule(const SchemaNodes& nodes, bool integer, Gbnf& gbnf,
                                   WorkBudget& budget);

}  // namespace kvkeep
