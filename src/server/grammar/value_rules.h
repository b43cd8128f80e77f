// Writes the rules of a graph of values, and lists their shapes.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "server/grammar/gbnf.h"
#include "server/grammar/schema_node.h"
#include "server/grammar/shape.h"
#include "server/grammar/value_graph.h"

namespace kvkeep {

// The sampler keeps the members of some containers apart. It knows one by its opening: the key of
// its property, a colon, a space and its bracket. A bracket alone stands for one under any key.
struct Openings {
  struct Held {
    std::string rule;  // For its bracket. Yet to be defined.
    char bracket = '[';
    std::set<std::string> texts;  // None if it may come with no property's name.
    bool strict = false;
  };

  std::vector<Held> held;
  std::set<std::string> others;
};

// Defines the brackets, and tells the sampler. A container whose opening does not tell it from the
// others gets a mark if its schema is strict, and is otherwise not held.
std::string WriteOpenings(const Openings& openings, bool has_unknown_others);

struct ValueRules {
  std::string root;           // A rule's name.
  std::vector<Shape> shapes;  // One for each node.
  Openings openings;
};

// The root has a value. Without `strict`, an array keeps its order and length even if its items may
// then repeat. It stops early if the budget runs out.
ValueRules WriteValueRules(const ValueGraph& graph, bool strict, Gbnf& gbnf, WorkBudget& budget,
                           Verdict& verdict);

}  // namespace kvkeep
