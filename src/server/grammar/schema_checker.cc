#include "server/grammar/schema_checker.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "server/grammar/regex.h"
#include "server/grammar/scalar_rules.h"
#include "server/text/utf8.h"

namespace kvkeep {
namespace {

constexpr int32_t kMaxCheckDepth = 16;

SchemaFit FitIf(bool holds) { return holds ? SchemaFit::kYes : SchemaFit::kNo; }

const Json& KeywordOf(const Json& schema, std::string_view keyword) {
  static const Json absent;
  const auto found = schema.find(keyword);
  return found == schema.end() ? absent : *found;
}

std::string_view TypeOfValue(const Json& value) {
  const bool is_whole = value.is_number() && value.get<double>() == std::trunc(value.get<double>());
  return is_whole ? "integer" : value.type_name();
}

// An integer counts as a number. The node is no choice, and has no constants.
std::string_view TypeOfNode(const ValueNode& node) {
  using enum ValueNode::Kind;
  if (node.kind == kString) return "string";
  if (node.kind == kArray) return "array";
  return node.kind == kObject || node.kind == kMap ? "object" : "number";
}

// Comparing two values costs no more than this.
int64_t StepsToCompare(const Json& value) {
  int64_t steps =
      1 + (value.is_string() ? std::ssize(value.get_ref<const std::string&>()) / 64 : 0);
  if (!value.is_structured()) return steps;
  for (const Json& member : value) steps += StepsToCompare(member);
  return steps;
}

SchemaFit NumberFits(double number, const Json& schema, std::string_view keyword,
                     const Json& rule) {
  if (rule.is_boolean() && keyword.starts_with("exclusive")) return SchemaFit::kYes;
  if (!rule.is_number() || std::abs(number) >= 0x1p53) return SchemaFit::kUnknown;
  const double limit = rule.get<double>();
  for (const auto& [name, is_upper, is_exclusive] : kBoundKeywords) {
    if (name != keyword) continue;
    if (number == limit) return FitIf(!is_exclusive && !HasExclusiveFlag(schema, is_upper));
    return FitIf((number < limit) == is_upper);
  }
  if (limit > 0 && std::fmod(number, limit) == 0) return SchemaFit::kYes;
  return limit > 0 && limit == std::trunc(limit) ? SchemaFit::kNo : SchemaFit::kUnknown;
}

}  // namespace

bool TakesType(const Json& schema, std::string_view type) {
  const Json& listed = KeywordOf(schema, "type");
  if (listed.empty() || (type == "null" && KeywordOf(schema, "nullable") == true)) return true;
  // A single value is a list of itself.
  return std::any_of(listed.begin(), listed.end(), [&](const Json& each) {
    const auto* name = each.get_ptr<const std::string*>();
    return name != nullptr && (*name == type || (*name == "number" && type == "integer"));
  });
}

std::string_view TypeLimitedBy(std::string_view keyword) {
  static const auto types = [] {
    std::map<std::string_view, std::string_view> all;
    const auto add = [&](std::string_view type, std::initializer_list<std::string_view> keywords) {
      for (const std::string_view each : keywords) all[each] = type;
    };
    add("any", {"type", "const", "enum", "not", "if", "$dynamicRef", "$recursiveRef"});
    add("array", {"items", "prefixItems", "additionalItems", "minItems", "maxItems", "uniqueItems",
                  "contains", "unevaluatedItems"});
    add("object", {"properties", "required", "additionalProperties", "patternProperties",
                   "propertyNames", "minProperties", "maxProperties", "dependencies",
                   "dependentRequired", "dependentSchemas", "unevaluatedProperties"});
    add("string",
        {"pattern", "format", "minLength", "maxLength", "contentEncoding", "contentSchema"});
    add("number", {"multipleOf"});
    for (const BoundKeyword& bound : kBoundKeywords) all[bound.name] = "number";
    return all;
  }();
  const auto found = types.find(keyword);
  return found == types.end() ? "" : found->second;
}

const Json* SchemaChecker::Resolve(const Json& reference) {
  const auto* text = reference.get_ptr<const std::string*>();
  if (text == nullptr || !text->starts_with('#')) return nullptr;
  budget_.Spend(std::ssize(*text) / 8);
  const auto [entry, added] = targets_.try_emplace(*text);
  try {
    if (added) entry->second = &root_.at(Json::json_pointer(text->substr(1)));
  } catch (const Json::exception&) {
    return nullptr;
  }
  return entry->second;
}

SchemaFit SchemaChecker::Matches(const std::string& pattern, std::string_view text) {
  if (!budget_.Spend(std::ssize(text) + std::ssize(pattern) / 8)) return SchemaFit::kUnknown;
  const auto [entry, added] = patterns_.try_emplace(pattern);
  if (added) entry->second = TextMatching(pattern, budget_).value_or(std::nullopt);
  return entry->second ? FitIf(entry->second->Accepts(text)) : SchemaFit::kUnknown;
}

SchemaFit SchemaChecker::Fits(const Json& value, const Json& schema, int32_t depth) {
  if (schema.is_boolean()) return FitIf(schema.get<bool>());
  if (!schema.is_object() || depth > kMaxCheckDepth || !budget_.Spend(8 + std::ssize(schema))) {
    return SchemaFit::kUnknown;
  }
  SchemaFit fit = FitsOwnKeywords(value, schema, depth);
  if (schema.contains("$ref")) {
    const Json* target = Resolve(schema["$ref"]);
    fit = std::min(fit, target == nullptr ? SchemaFit::kUnknown : Fits(value, *target, depth + 1));
  }
  for (const std::string_view keyword : {"allOf", "anyOf", "oneOf"}) {
    const Json& parts = KeywordOf(schema, keyword);
    if (!parts.is_array() || fit == SchemaFit::kNo) continue;
    if (!budget_.Spend(std::ssize(parts))) return SchemaFit::kUnknown;
    std::multiset<SchemaFit> fits;
    for (const Json& part : parts) fits.insert(Fits(value, part, depth + 1));
    if (fits.empty()) continue;
    fit = std::min(fit, keyword == "allOf" ? *fits.begin() : *fits.rbegin());
    if (keyword == "oneOf" && fits.count(SchemaFit::kNo) + 1 < fits.size()) {
      fit = std::min(fit, SchemaFit::kUnknown);
    }
  }
  return fit;
}

SchemaFit SchemaChecker::FitsOwnKeywords(const Json& value, const Json& schema, int32_t depth) {
  if (!budget_.Spend(2 * std::ssize(schema))) return SchemaFit::kUnknown;
  SchemaFit fit = SchemaFit::kYes;
  for (auto member = schema.begin(); member != schema.end() && fit != SchemaFit::kNo; ++member) {
    const std::string_view type = TypeLimitedBy(member.key());
    if (type != "any" && type != value.type_name()) continue;
    fit = std::min(fit, FitsKeyword(value, schema, member.key(), *member, depth));
  }
  return fit;
}

SchemaFit SchemaChecker::FitsConstants(const Json& value, const Json& rule, bool is_list) {
  const bool is_member = is_list && !rule.empty() && std::less_equal()(&rule.front(), &value) &&
                         std::less_equal()(&value, &rule.back());
  if (is_member || &value == &rule) return SchemaFit::kYes;
  if (!budget_.Spend(StepsToCompare(rule))) return SchemaFit::kUnknown;
  if (is_list ? std::ranges::count(rule, value) > 0 : rule == value) return SchemaFit::kYes;
  // Objects that differ only in their order are equal.
  return value.is_structured() ? SchemaFit::kUnknown : SchemaFit::kNo;
}

SchemaFit SchemaChecker::FitsKeyword(const Json& value, const Json& schema,
                                     std::string_view keyword, const Json& rule, int32_t depth) {
  if (keyword == "type") {
    budget_.Spend(std::ssize(rule));
    return FitIf(TakesType(schema, TypeOfValue(value)));
  }
  if (keyword == "const" || (keyword == "enum" && rule.is_array())) {
    return FitsConstants(value, rule, /*is_list=*/keyword == "enum");
  }
  if (keyword == "not") {
    const SchemaFit other = Fits(value, rule, depth + 1);
    return other == SchemaFit::kUnknown ? other : FitIf(other == SchemaFit::kNo);
  }
  if (TypeLimitedBy(keyword) == "number") {
    return NumberFits(value.get<double>(), schema, keyword, rule);
  }
  // Whoever lists values means them to be of their format.
  if (keyword == "format" || keyword == "contentEncoding") return SchemaFit::kYes;
  const auto* text = value.get_ptr<const std::string*>();
  if (text == nullptr || !budget_.Spend(std::ssize(*text) / 8)) return SchemaFit::kUnknown;
  if (keyword == "pattern" && rule.is_string()) {
    return Matches(rule.get_ref<const std::string&>(), *text);
  }
  if (!keyword.ends_with("Length") || !rule.is_number()) return SchemaFit::kUnknown;
  const auto length = static_cast<double>(CountCharacters(*text));
  return FitIf(keyword == "minLength" ? length >= rule.get<double>()
                                      : length <= rule.get<double>());
}

bool SchemaChecker::Excludes(const Json& schema, const ValueGraph& graph, int32_t id,
                             int32_t depth) {
  const ValueNode& node = graph[id];
  if (!node.has_value || schema == false) return true;
  if (!schema.is_object() || depth > kMaxCheckDepth || !budget_.Spend(8 + std::ssize(schema))) {
    return false;
  }
  if (node.kind == ValueNode::Kind::kChoice) {
    return std::ranges::all_of(
        node.parts, [&](int32_t part) { return Excludes(schema, graph, part, depth + 1); });
  }
  if (node.kind == ValueNode::Kind::kConstants) {
    return std::ranges::all_of(node.constants, [&](const Json* value) {
      return Fits(*value, schema, depth) == SchemaFit::kNo;
    });
  }
  const auto excludes = [&](const Json& part) { return Excludes(part, graph, id, depth + 1); };
  const Json* target = Resolve(KeywordOf(schema, "$ref"));
  if (target != nullptr && excludes(*target)) return true;
  for (const std::string_view keyword : {"allOf", "anyOf", "oneOf"}) {
    const Json& parts = KeywordOf(schema, keyword);
    if (!parts.is_array() || !budget_.Spend(std::ssize(parts))) continue;
    if (keyword == "allOf" ? std::any_of(parts.begin(), parts.end(), excludes)
                           : std::all_of(parts.begin(), parts.end(), excludes)) {
      return true;
    }
  }
  return OwnKeywordsExclude(schema, graph, id, depth);
}

bool SchemaChecker::OwnKeywordsExclude(const Json& schema, const ValueGraph& graph, int32_t id,
                                       int32_t depth) {
  const std::string_view type = TypeOfNode(graph[id]);
  const Json& listed = KeywordOf(schema, "enum");
  if (!budget_.Spend(std::ssize(listed) + std::ssize(KeywordOf(schema, "type")))) return false;
  if (!TakesType(schema, type == "number" ? "integer" : type)) return true;
  const auto has_type = [&](const Json& value) { return type == value.type_name(); };
  if (schema.contains("const") && !has_type(schema["const"])) return true;
  if (listed.is_array() && std::none_of(listed.begin(), listed.end(), has_type)) return true;
  return graph[id].kind == ValueNode::Kind::kObject && ExcludesObject(schema, graph, id, depth);
}

bool SchemaChecker::ExcludesObject(const Json& schema, const ValueGraph& graph, int32_t id,
                                   int32_t depth) {
  const std::vector<ValueNode::Property>& properties = graph[id].properties;
  const Json& required = KeywordOf(schema, "required");
  const Json& listed = KeywordOf(schema, "properties");
  if (!budget_.Spend((1 + std::ssize(properties)) * (std::ssize(required) + std::ssize(listed)) /
                     4)) {
    return false;
  }
  const auto is_never_written = [&](const Json& name) {
    return name.is_string() && std::ranges::count(properties, name.get_ref<const std::string&>(),
                                                  &ValueNode::Property::name) == 0;
  };
  if (required.is_array() && std::any_of(required.begin(), required.end(), is_never_written)) {
    return true;
  }
  const Json& others = KeywordOf(schema, "additionalProperties");
  const bool has_patterns = schema.contains("patternProperties");
  return std::ranges::any_of(properties, [&](const ValueNode::Property& property) {
    if (!property.required) return false;
    const Json& own = KeywordOf(listed, property.name);
    if (own.is_null() && has_patterns) return false;
    return Excludes(own.is_null() ? others : own, graph, property.value, depth + 1);
  });
}

}  // namespace kvkeep
