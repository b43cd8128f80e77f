// Makes the graph of a JSON Schema's values. It borrows what it is given.
//
// A node stands for several parts of the schema at once: `allOf`, and a `$ref` with the keywords
// beside it, only add to that list. `anyOf` and `oneOf` make a node of the list with each
// alternative.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "lib/json/json.h"
#include "server/grammar/gbnf.h"
#include "server/grammar/schema_checker.h"
#include "server/grammar/schema_node.h"
#include "server/grammar/value_graph.h"

namespace kvkeep {

class SchemaReader {
 public:
  struct Options {
    bool root_is_object = false;  // If it has no `type`.
    bool tags_lead = false;       // A union's `discriminator` is its objects' first property.
    bool skips_unions_of_object = false;  // Those beside `properties` are passed over.
  };

  // Strings and numbers are written to `gbnf` as they are read.
  SchemaReader(const SchemaNode& root, Options options, Gbnf& gbnf, SchemaBudgets& budgets);

  // Reads one node, so that the caller can stop at a limit. False once the graph is whole.
  bool ReadNext();

  // Then refuses each `oneOf` and `not` that the graph's values may break.
  void CheckExclusions();

  const ValueGraph& graph() const { return graph_; }
  bool has_tags() const { return has_tags_; }
  bool has_unions_of_object() const { return has_unions_of_object_; }

 private:
  static constexpr int32_t kMaxPartsOfValue = 256;

  struct Union {
    SchemaNode owner;
    std::string_view keyword;
  };

  // All that one value must fit.
  struct Demands {
    SchemaNodes nodes;              // Only their own keywords count.
    std::vector<Union> unions;      // Yet to be chosen from.
    std::vector<const Json*> tags;  // Names of properties that it must have.
    bool is_impossible = false;
  };

  // None of a node's values may fit `rule`, or if that is a list, any of its schemas but `own`.
  struct Exclusion {
    int32_t id;
    Union rule;
    const Json* own = nullptr;
  };

  void Include(const SchemaNode& node, Demands& demands, int32_t& parts_left);
  bool IncludeOwnKeywords(const SchemaNode& node, Demands& demands);
  SchemaNode Target(const SchemaNode& node, const Json& reference);
  int32_t IdOf(const SchemaNodes& nodes, const std::string& path, Demands demands);
  int32_t IdOf(const SchemaNodes& nodes, const std::string& path);
  int32_t Add(ValueNode node);
  void FindValues();

  ValueNode Read(int32_t id, Demands demands);
  ValueNode ReadUnion(Demands demands, const std::string& path);
  ValueNode ReadConstants(const SchemaNodes& nodes, const SchemaNode& source);
  ValueNode ReadType(const Demands& demands, std::string_view type, const std::string& path);
  ValueNode ReadArray(const SchemaNodes& nodes, const std::string& path);

  // These are in object_reader.cc.
  ValueNode ReadObject(const Demands& demands, const std::string& path);
  ValueNode ReadMap(const SchemaNodes& nodes, const std::string& path);
  bool HasNumbersForKeys(const SchemaNode& node);
  void AddUnlistedRules(const SchemaNode& node, const std::string& name, bool is_listed,
                        bool ignores_closing, SchemaNodes& rules);

  const SchemaNode root_;
  const Options options_;
  Gbnf& gbnf_;
  SchemaBudgets& budgets_;
  SchemaChecker checker_;
  ValueGraph graph_;
  std::map<std::vector<const Json*>, int32_t> ids_;
  std::map<int32_t, Demands> unread_;
  std::vector<Exclusion> exclusions_;
  std::map<std::string, std::unique_ptr<Json>> key_schemas_;  // By their patterns.
  bool has_tags_ = false;
  bool has_unions_of_object_ = false;
};

}  // namespace kvkeep
