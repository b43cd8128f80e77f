#include "server/grammar/schema_grammar.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string_view>
#include <vector>

#include "server/grammar/schema_compiler.h"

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

}  // namespace

Result<std::string> SchemaGrammar::Add(const JsonSchema& schema, bool must_be_object) {
  return schema.schema == nullptr ? AnyObject() : Compile(schema, must_be_object);
}

Result<std::string> SchemaGrammar::Compile(const JsonSchema& schema, bool must_be_object) {
  Measure(*schema.schema, values_, text_bytes_);
  if (values_ > kMaxSchemaValues || text_bytes_ > kMaxSchemaTextBytes) {
    return RefuseSchema(schema.path,
                        fmt::format("takes the request's schemas over the limit of {} JSON values "
                                    "or {} bytes of text",
                                    kMaxSchemaValues, kMaxSchemaTextBytes));
  }
  Gbnf gbnf(fmt::format("{}{}-", prefix_, schemas_++));
  SchemaCompiler compiler(*schema.schema, schema.path, must_be_object, gbnf, budget_);
  while (compiler.WriteNext()) {
    const Verdict& verdict = compiler.verdict();
    if (!verdict.within_limits) return Fail(verdict.within_limits.error());
    if (schema.strict && !verdict.enforced) return Fail(verdict.enforced.error());
    if (rules_.size() + gbnf.text().size() > kMaxRulesBytes) {
      // The wasted work counts, so that many such schemas in one request cannot each take this
      // long.
      budget_.Spend(kMaxRulesBytes);
      return RefuseSchema(
          schema.path, fmt::format("needs a grammar over the limit of {} bytes", kMaxRulesBytes));
    }
  }
  const auto width = MeasureWidth(compiler.shapes(), budget_);
  if (!width) {
    return RefuseSchema(
        compiler.path(width.error()),
        fmt::format("is too complex to enforce: it can go on in over {} ways at once, or is its "
                    "own alternative. Begin each object of a recursive 'anyOf' with a required "
                    "property that tells it apart",
                    kMaxGrammarWidth));
  }
  if (must_be_object && !IsAlwaysObject(compiler.shapes())) {
    return RefuseSchema(schema.path, "must be the schema of an object");
  }
  // Only now, so that a schema that is refused leaves no rules behind.
  rules_ += gbnf.text();
  width_ = std::max(width_, *width);
  return compiler.rule(0);
}

// Outside the limits, since it is written once however many tools use it.
const std::string& SchemaGrammar::AnyObject() {
  if (!any_object_.empty()) return any_object_;
  const Json anything = true;
  Gbnf gbnf(prefix_ + "any");
  SchemaCompiler compiler(anything, "", /*root_is_object=*/true, gbnf, budget_);
  while (compiler.WriteNext()) continue;
  rules_ += gbnf.text();
  return any_object_ = compiler.rule(0);
}

}  // namespace kvkeep
