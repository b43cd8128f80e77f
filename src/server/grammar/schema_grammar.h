// Turns JSON Schemas into GBNF. Whatever a grammar matches is valid under its schema, and has one
// spelling: on one line, a space after each colon and comma, and properties in the schema's order.
// That is how templates write a call, so one that is sent back is the same text.
#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "kvkeep/result.h"
#include "lib/json/json.h"
#include "server/grammar/gbnf.h"
#include "server/grammar/schema_reader.h"
#include "server/grammar/value_rules.h"

namespace kvkeep {

struct JsonSchema {
  const Json* schema = nullptr;  // Null for any object.
  std::string path;              // What errors call it.
  // Refuse what cannot be enforced, rather than pass over it.
  bool strict = false;
};

// A value's type, an object's required members, and the types of those that it lists.
Json OutlineOf(const Json& schema);

// Holds the schemas of one request, which share its limits.
class SchemaGrammar {
 public:
  // The names of rules begin with `prefix`. All the schemas together may take `work_steps` for
  // their strings and numbers, and as many for the rest.
  explicit SchemaGrammar(std::string prefix, int64_t work_steps = 8'000'000)
      : gbnf_(std::move(prefix)), budgets_{WorkBudget(work_steps), WorkBudget(work_steps)} {}

  // Returns the name of the schema's rule. One that is not strict fails only past a limit.
  Result<std::string> Add(const JsonSchema& schema, bool must_be_object);

  // `has_other_json` if the reply may hold JSON that follows none of these schemas.
  std::string rules(bool has_other_json = false) const {
    return gbnf_.text() + WriteOpenings(openings_, has_other_json);
  }
  int64_t width() const { return width_; }  // Of the widest.

 private:
  Status Check(const JsonSchema& schema, const Verdict& verdict);
  Result<std::string> CompileOutline(const JsonSchema& schema);
  Result<std::string> Compile(const JsonSchema& schema, SchemaReader::Options options);
  std::string Anything(bool must_be_object);

  Gbnf gbnf_;
  SchemaBudgets budgets_;
  Openings openings_;
  int64_t values_ = 0;
  int64_t text_bytes_ = 0;
  int64_t width_ = 0;
};

}  // namespace kvkeep
