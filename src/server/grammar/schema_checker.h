// Tells what a schema makes of given values, where that can be known. It borrows the schema and the
// budget, and knows nothing once the budget is spent.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "lib/json/json.h"
#include "server/grammar/automaton.h"
#include "server/grammar/value_graph.h"

namespace kvkeep {

// In this order, so that the least of several is their conjunction.
enum class SchemaFit { kNo, kUnknown, kYes };

// Whether a schema's `type`, if it has one, takes all values of a type. `integer` is within
// `number`, and OpenAPI's `nullable` adds `null`.
bool TakesType(const Json& schema, std::string_view type);

// The type that a keyword limits, or "any". Empty for an annotation, and for a keyword that only
// leads to other schemas of the same value.
std::string_view TypeLimitedBy(std::string_view keyword);

class SchemaChecker {
 public:
  SchemaChecker(const Json& root, WorkBudget& budget) : root_(root), budget_(budget) {}

  // Null unless it is a pointer from '#' to a part of the schema.
  const Json* Resolve(const Json& reference);

  SchemaFit Matches(const std::string& pattern, std::string_view text);
  SchemaFit Fits(const Json& value, const Json& schema, int32_t depth = 0);
  // Passes over references and alternatives. `schema` is an object.
  SchemaFit FitsOwnKeywords(const Json& value, const Json& schema, int32_t depth = 0);

  // Whether it is sure that none of a node's values is valid under `schema`.
  bool Excludes(const Json& schema, const ValueGraph& graph, int32_t id, int32_t depth = 0);

 private:
  SchemaFit FitsConstants(const Json& value, const Json& rule, bool is_list);
  SchemaFit FitsKeyword(const Json& value, const Json& schema, std::string_view keyword,
                        const Json& rule, int32_t depth);
  bool OwnKeywordsExclude(const Json& schema, const ValueGraph& graph, int32_t id, int32_t depth);
  bool ExcludesObject(const Json& schema, const ValueGraph& graph, int32_t id, int32_t depth);

  const Json& root_;
  WorkBudget& budget_;
  std::map<std::string, const Json*> targets_;
  std::map<std::string, std::optional<Automaton>> patterns_;
};

}  // namespace kvkeep
