// The rules for a schema's strings and numbers. Lengths, patterns and bounds become automata, whose
// intersection is written out. What cannot be enforced is refused in `node`, and left out.
#pragma once

#include "server/grammar/gbnf.h"
#include "server/grammar/schema_node.h"

namespace kvkeep {

GbnfTerm AnyStringRule(Gbnf& gbnf);
GbnfTerm StringRule(SchemaNode& node, Gbnf& gbnf, WorkBudget& budget);
GbnfTerm NumberRule(SchemaNode& node, bool integer, Gbnf& gbnf, WorkBudget& budget);

}  // namespace kvkeep
