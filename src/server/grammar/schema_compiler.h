// Writes the rules of one JSON Schema, and lists their shapes. It borrows what it is given.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "lib/json/json.h"
#include "server/grammar/gbnf.h"
#include "server/grammar/schema_node.h"
#include "server/grammar/shape.h"

namespace kvkeep {

class SchemaCompiler {
 public:
  // A root with no `type` counts as an object if `root_is_object`.
  SchemaCompiler(const Json& root, const std::string& path, bool root_is_object, Gbnf& gbnf,
                 WorkBudget& budget);

  // Writes one rule, so that the caller can stop at a limit. False once all the rules are written.
  bool WriteNext();

  // On the rules so far.
  const Verdict& verdict() const { return verdict_; }

  // The root's comes first.
  const std::vector<Shape>& shapes() const { return shapes_; }
  const std::string& rule(int32_t id) const { return subschemas_[id].rule; }
  const std::string& path(int32_t id) const { return subschemas_[id].path; }

 private:
  struct Subschema {
    const Json* schema;  // Null for one of several types that a schema lists.
    std::string path;
    std::string rule;
  };

  struct Property {
    std::string name;
    int32_t value;
    bool required;
  };

  struct Written {
    Shape shape;
    std::string body;
  };

  int32_t Add(const Json* schema, std::string path);
  int32_t IdOf(const Json* schema, std::string path);  // Null is any value.
  void Define(int32_t id, Written written);

  Written Write(SchemaNode& node);
  Written WriteChoice(std::vector<int32_t> parts) const;
  int32_t Resolve(SchemaNode& node, const std::string& reference);
  std::vector<int32_t> ListAlternatives(SchemaNode& node, std::string_view keyword);
  std::vector<std::string> ReadTypes(SchemaNode& node) const;
  Written WriteConstants(SchemaNode& node, const std::vector<const Json*>& values);
  Written WriteType(SchemaNode& node, std::string_view type);
  Written WriteArray(SchemaNode& node);
  Written WriteObject(SchemaNode& node);
  Written WriteProperties(const std::vector<Property>& properties);
  Written WriteList(Shape::Kind kind, const std::string& label, int32_t item,
                    const SchemaNode::Counts& counts);

  const Json& root_;
  const bool root_is_object_;
  Gbnf& gbnf_;
  WorkBudget& budget_;
  Verdict verdict_;
  std::deque<Subschema> subschemas_;
  std::vector<Shape> shapes_;
  std::map<const Json*, int32_t> ids_;
  size_t written_ = 0;
};

}  // namespace kvkeep
