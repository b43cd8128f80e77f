// Writes the rules of a graph of values, and lists their shapes.
#pragma once

#include <string>
#include <vector>

#include "server/grammar/gbnf.h"
#include "server/grammar/schema_node.h"
#include "server/grammar/shape.h"
#include "server/grammar/value_graph.h"

namespace kvkeep {

struct ValueRules {
  std::string root;           // A rule's name.
  std::vector<Shape> shapes;  // One for each node.
};

// The root has a value. Without `strict`, an array keeps its order and length even if its items may
// then repeat. It stops early if the budget runs out.
ValueRules WriteValueRules(const ValueGraph& graph, bool strict, Gbnf& gbnf, WorkBudget& budget,
                           Verdict& verdict);

}  // namespace kvkeep
