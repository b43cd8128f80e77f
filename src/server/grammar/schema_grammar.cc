#include "server/grammar/schema_grammar.h"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <nlohmann/json.hpp>
#include <string_view>
#include <vector>

namespace kvkeep {
namespace {

constexpr int64_t kMaxSchemaValues = 32768;
constexpr int64_t kMaxSchemaTextBytes = 1 << 20;
constexpr size_t kMaxRulesBytes = 1 << 20;

void Measure(const Json& value, int64_t& values, int64_t& text_bytes) {
  if (++values > kMaxSchemaValues) return;
  if (value.is_string()) text_bytes += std::ssize(value.get_ref<const std::string&>());
  if (!value.is_structured()) return;
  for (auto member = value.begin(); member != value.end(); ++member) {
    if (value.is_object()) text_bytes += std::ssize(member.key());
    Measure(*member, values, text_bytes);
  }
}

tl::unexpected<Error> RefuseSchema(const std::string& path, std::string_view problem) {
  return Fail(ErrorCode::kInvalidArgument, fmt::format("'{}' {}.", path, problem), path);
}

bool IsAlwaysObject(const std::vector<Shape>& shapes) {
  return std::ranges::all_of(Alternatives(shapes, 0).value(),
                             [&](int32_t id) { return shapes[id].kind == Shape::Kind::kObject; });
}

// The deepest of the parts that leave the root with no value.
const std::string& PathWithoutValue(const ValueGraph& graph) {
  int32_t id = 0;
  for (size_t steps = 0; steps < kMaxJsonDepth; ++steps) {
    const auto lacking = std::ranges::find_if(graph[id].properties, [&](const auto& property) {
      return property.required && !graph[property.value].has_value;
    });
    if (lacking == graph[id].properties.end()) break;
    id = lacking->value;
  }
  return graph[id].path;
}

}  // namespace

Json OutlineOf(const Json& schema) {
  Json outline = Json::object();
  if (schema.contains("type")) outline["type"] = schema["type"];
  if (schema.contains("required")) outline["required"] = schema["required"];
  const auto listed = schema.find("properties");
  if (listed == schema.end() || !listed->is_object()) return outline;
  auto& properties = (outline["properties"] = Json::object()).get_ref<Json::object_t&>();
  for (const auto& [name, value] : listed->items()) {
    Json type = Json::object();
    if (value.contains("type")) type["type"] = value["type"];
    properties.emplace_back(name, std::move(type));  // The keys differ, so no search is needed.
  }
  return outline;
}

Result<std::string> SchemaGrammar::Add(const JsonSchema& schema, bool must_be_object) {
  if (schema.schema == nullptr) return Anything(/*must_be_object=*/true);
  Measure(*schema.schema, values_, text_bytes_);
  if (values_ > kMaxSchemaValues || text_bytes_ > kMaxSchemaTextBytes) {
    return RefuseSchema(schema.path,
                        fmt::format("takes the request's schemas over the limit of {} JSON values "
                                    "or {} bytes of text",
                                    kMaxSchemaValues, kMaxSchemaTextBytes));
  }
  Result<std::string> rule = Compile(schema, {.root_is_object = must_be_object});
  // A schema that is refused leaves no rules behind.
  if (!rule) gbnf_.Undo();
  gbnf_.Commit();
  return rule;
}

Status SchemaGrammar::Check(const JsonSchema& schema, const Verdict& verdict) {
  if (!verdict.within_limits) return verdict.within_limits;
  if (gbnf_.text().size() > kMaxRulesBytes) {
    // The wasted work counts, so that many such schemas in one request cannot each take this long.
    budgets_.structure.Spend(kMaxRulesBytes);
    return RefuseSchema(schema.path,
                        fmt::format("needs a grammar over the limit of {} bytes", kMaxRulesBytes));
  }
  if (!budgets_.structure.Spend(0)) {
    return RefuseSchema(schema.path, "is too complex to enforce: it has too many combinations");
  }
  return schema.strict ? verdict.enforced : Status();
}

Result<std::string> SchemaGrammar::CompileOutline(const JsonSchema& schema) {
  Verdict verdict;
  const Json* reference = SchemaNode(*schema.schema, "", verdict).Read("$ref");
  const Json* target = reference == nullptr
                           ? nullptr
                           : SchemaChecker(*schema.schema, budgets_.structure).Resolve(*reference);
  const Json outline = OutlineOf(target == nullptr ? *schema.schema : *target);
  gbnf_.Undo();
  if (outline == *schema.schema) return Anything(/*must_be_object=*/false);
  return Compile({&outline, schema.path}, {});
}

Result<std::string> SchemaGrammar::Compile(const JsonSchema& schema,
                                           SchemaReader::Options options) {
  const bool must_be_object = options.root_is_object;
  Verdict verdict;
  const auto check = [&] { return Check(schema, verdict); };
  SchemaReader reader(SchemaNode(*schema.schema, schema.path, verdict), options, gbnf_, budgets_);
  while (check() && reader.ReadNext()) continue;
  if (schema.strict && check()) reader.CheckExclusions();
  if (const Status read = check(); !read) return Fail(read.error());
  const ValueGraph& graph = reader.graph();
  if (!graph[0].has_value) {
    if (!schema.strict && !must_be_object) return CompileOutline(schema);
    return RefuseSchema(PathWithoutValue(graph), must_be_object && graph[0].properties.empty()
                                                     ? "must be the schema of an object"
                                                     : "leaves no value that can be generated");
  }
  ValueRules rules = WriteValueRules(graph, schema.strict, gbnf_, budgets_.structure, verdict);
  if (const Status written = check(); !written) return Fail(written.error());
  const auto width = MeasureWidth(rules.shapes, budgets_.structure);
  const bool can_lead = !options.tags_lead && reader.has_tags();
  const bool can_skip =
      !schema.strict && !options.skips_unions_of_object && reader.has_unions_of_object();
  if (!width && (can_lead || can_skip)) {
    gbnf_.Undo();
    (can_lead ? options.tags_lead : options.skips_unions_of_object) = true;
    return Compile(schema, options);
  }
  if (!width) {
    return RefuseSchema(
        graph[width.error()].path,
        fmt::format("is too complex to enforce: it can go on in over {} ways at once, or is its "
                    "own alternative. Begin each object of a recursive 'anyOf' with a required "
                    "property that tells it apart",
                    kMaxGrammarWidth));
  }
  if (must_be_object && !IsAlwaysObject(rules.shapes)) {
    return RefuseSchema(schema.path, "must be the schema of an object");
  }
  std::ranges::move(rules.openings.held, std::back_inserter(openings_.held));
  openings_.others.merge(rules.openings.others);
  width_ = std::max(width_, *width);
  return std::move(rules.root);
}

// Outside the limits, since it is written once however many tools use it.
std::string SchemaGrammar::Anything(bool must_be_object) {
  const std::string key = must_be_object ? "#any object" : "#any value";
  if (const GbnfTerm* known = gbnf_.Recall(key)) return known->text;
  openings_.others.insert({"[", "{"});
  const Json anything = true;
  Verdict verdict;
  SchemaBudgets budgets{WorkBudget(INT64_MAX), WorkBudget(INT64_MAX)};
  SchemaReader reader(SchemaNode(anything, "", verdict), {.root_is_object = must_be_object}, gbnf_,
                      budgets);
  while (reader.ReadNext()) continue;
  const ValueRules rules =
      WriteValueRules(reader.graph(), /*strict=*/false, gbnf_, budgets.structure, verdict);
  gbnf_.Remember(key, {rules.root});
  gbnf_.Commit();
  return rules.root;
}

}  // namespace kvkeep
