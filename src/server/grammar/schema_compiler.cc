#include "server/grammar/schema_compiler.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "server/grammar/scalar_rules.h"
#include "server/text/spaced_json.h"

namespace kvkeep {
namespace {

constexpr size_t kMaxEnumValues = 2048;

const Json kAnyValue = true;

// Each type, and the keywords that speak of it alone.
const std::map<std::string, std::vector<std::string_view>> kKeywordsByType = {
    {"array", {"items", "minItems", "maxItems"}},
    {"boolean", {}},
    {"integer", {}},
    {"null", {}},
    {"number", {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}},
    {"object", {"properties", "required", "additionalProperties"}},
    {"string", {"pattern", "format", "minLength", "maxLength"}},
};

bool HasType(const Json& value, std::string_view type) {
  if (type != "integer") return type == value.type_name();
  return value.is_number() && value.get<double>() == std::trunc(value.get<double>());
}

std::set<std::string> ReadRequired(SchemaNode& node) {
  std::set<std::string> names;
  const Json* listed = node.ReadArray("required");
  if (listed == nullptr) return names;
  for (const Json& name : *listed) {
    if (name.is_string()) {
      names.insert(name.get<std::string>());
    } else {
      node.Refuse("required", "must hold only strings", ErrorCode::kInvalidArgument);
    }
  }
  return names;
}

}  // namespace

SchemaCompiler::SchemaCompiler(const Json& root, const std::string& path, bool root_is_object,
                               Gbnf& gbnf, WorkBudget& budget)
    : root_(root), root_is_object_(root_is_object), gbnf_(gbnf), budget_(budget) {
  IdOf(&root, path);
}

bool SchemaCompiler::WriteNext() {
  if (written_ == subschemas_.size()) return false;
  const auto id = static_cast<int32_t>(written_++);
  if (subschemas_[id].schema == nullptr) return true;
  SchemaNode node(*subschemas_[id].schema, subschemas_[id].path, verdict_);
  Define(id, Write(node));
  return true;
}

int32_t SchemaCompiler::Add(const Json* schema, std::string path) {
  subschemas_.push_back({schema, std::move(path), gbnf_.NewName()});
  shapes_.emplace_back();
  return static_cast<int32_t>(shapes_.size() - 1);
}

// A subschema is only queued here, and once. So references may form a cycle, and nothing recurses.
int32_t SchemaCompiler::IdOf(const Json* schema, std::string path) {
  if (schema == nullptr || (schema != &root_ && (*schema == true || *schema == Json::object()))) {
    schema = &kAnyValue;
  }
  const auto [entry, added] = ids_.try_emplace(schema);
  if (added) entry->second = Add(schema, std::move(path));
  return entry->second;
}

void SchemaCompiler::Define(int32_t id, Written written) {
  shapes_[id] = std::move(written.shape);
  gbnf_.Define(rule(id), written.body);
}

SchemaCompiler::Written SchemaCompiler::Write(SchemaNode& node) {
  if (!node.schema().is_object() && node.schema() != true) {
    node.Refuse("", "must be a schema that some value fits", ErrorCode::kInvalidArgument);
  }
  if (const std::string* reference = node.ReadString("$ref")) {
    node.RefuseUnread("$ref");
    return WriteChoice({Resolve(node, *reference)});
  }
  for (const std::string_view keyword : {"anyOf", "oneOf", "allOf"}) {
    // Beside properties, alternatives commonly say only which of them are required.
    if (!node.Has(keyword) || node.Has("properties")) continue;
    std::vector<int32_t> parts = ListAlternatives(node, keyword);
    node.RefuseUnread(keyword);
    return WriteChoice(std::move(parts));
  }
  if (const Json* constant = node.Read("const")) return WriteConstants(node, {constant});
  if (const Json* listed = node.ReadArray("enum")) {
    std::vector<const Json*> values;
    for (const Json& value : *listed) values.push_back(&value);
    return WriteConstants(node, values);
  }

  // Each type has a shape of its own, and the schema is the choice between them.
  const std::vector<std::string> types = ReadTypes(node);
  std::vector<int32_t> parts;
  for (const std::string& type : types) {
    parts.push_back(Add(nullptr, node.PathOf("")));
    Define(parts.back(), WriteType(node, type));
  }
  // A keyword of another type says nothing about these.
  for (const auto& [type, keywords] : kKeywordsByType) {
    for (const std::string_view keyword : keywords) node.Read(keyword);
  }
  node.RefuseUnread("");
  return WriteChoice(std::move(parts));
}

SchemaCompiler::Written SchemaCompiler::WriteChoice(std::vector<int32_t> parts) const {
  std::string body;
  for (const int32_t part : parts) body += (body.empty() ? "" : " | ") + rule(part);
  return {{.kind = Shape::Kind::kChoice, .parts = std::move(parts)}, std::move(body)};
}

int32_t SchemaCompiler::Resolve(SchemaNode& node, const std::string& reference) {
  const Json* target = reference == "#" || reference.starts_with("#/") ? &root_ : nullptr;
  std::string path = subschemas_[0].path;
  try {
    if (target != nullptr) target = &root_.at(Json::json_pointer(reference.substr(1)));
    std::string steps = reference.substr(std::min<size_t>(2, reference.size()));
    std::ranges::replace(steps, '/', '.');
    path = SchemaNode(root_, path, verdict_).PathOf(steps);
  } catch (const Json::exception&) {
    target = nullptr;
  }
  if (target == nullptr) node.Refuse("$ref", "must name a part of the same schema, from '#'");
  return IdOf(target, std::move(path));
}

std::vector<int32_t> SchemaCompiler::ListAlternatives(SchemaNode& node, std::string_view keyword) {
  const Json* listed = node.ReadArray(keyword);
  if (listed == nullptr || listed->empty()) {
    node.Refuse(keyword, "must not be empty", ErrorCode::kInvalidArgument);
    return {IdOf(nullptr, node.PathOf(keyword))};
  }
  if (keyword != "anyOf" && listed->size() > 1) {
    node.Refuse(keyword, "cannot be enforced with more than one schema; 'anyOf' can");
    if (keyword == "allOf") return {IdOf(nullptr, node.PathOf(keyword))};
  }
  std::vector<int32_t> parts;
  for (const Json& part : *listed) {
    parts.push_back(IdOf(&part, fmt::format("{}[{}]", node.PathOf(keyword), parts.size())));
  }
  return parts;
}

// With no `type`, those that the keywords speak of, or else all.
std::vector<std::string> SchemaCompiler::ReadTypes(SchemaNode& node) const {
  std::set<std::string> types;
  if (const Json* listed = node.Read("type")) {
    if (listed->empty() || listed->is_object()) {
      node.Refuse("type", "must name types of JSON Schema", ErrorCode::kInvalidArgument);
    }
    for (const Json& type : *listed) {  // A single value is a list of itself.
      if (type.is_string() && kKeywordsByType.contains(type.get<std::string>())) {
        types.insert(type.get<std::string>());
      } else {
        node.Refuse("type", "must name types of JSON Schema", ErrorCode::kInvalidArgument);
      }
    }
  }
  if (!types.empty()) return {types.begin(), types.end()};
  if (root_is_object_ && &node.schema() == &root_) return {"object"};
  for (const auto& [type, keywords] : kKeywordsByType) {
    const auto has = [&](std::string_view keyword) { return node.Has(keyword); };
    if (std::ranges::any_of(keywords, has)) types.insert(type);
  }
  if (types.empty()) return {"array", "boolean", "null", "number", "object", "string"};
  return {types.begin(), types.end()};
}

SchemaCompiler::Written SchemaCompiler::WriteConstants(SchemaNode& node,
                                                       const std::vector<const Json*>& values) {
  const std::string_view keyword = node.Has("const") ? "const" : "enum";
  const std::vector<std::string> types = ReadTypes(node);
  const Json* listed = node.ReadArray("enum");
  node.RefuseUnread(keyword);
  Shape shape;
  std::map<std::string, std::string> texts;
  for (const Json* value : values) {
    const auto fits = [&](const std::string& type) { return HasType(*value, type); };
    if (std::ranges::none_of(types, fits)) continue;
    if (keyword == "const" && listed != nullptr && std::ranges::count(*listed, *value) == 0) {
      continue;
    }
    shape.constants.insert(texts.try_emplace(SpacedJson(*value)).first->first);
  }
  if (texts.size() > kMaxEnumValues) {
    node.RefuseAsOverLimit(keyword, fmt::format("{} values", kMaxEnumValues));
  }
  if (texts.empty() || texts.size() > kMaxEnumValues) {
    node.Refuse(keyword, "must have a value of the schema's type", ErrorCode::kInvalidArgument);
    return WriteChoice({IdOf(nullptr, node.PathOf(keyword))});
  }
  GbnfTerm term = gbnf_.OneOf(texts);
  shape.own_width = term.width;
  return {std::move(shape), std::move(term.text)};
}

SchemaCompiler::Written SchemaCompiler::WriteType(SchemaNode& node, std::string_view type) {
  if (type == "array") return WriteArray(node);
  if (type == "object") return WriteObject(node);
  if (type == "null") return {{}, R"("null")"};
  if (type == "boolean") return {{.own_width = 2}, R"("true" | "false")"};
  GbnfTerm term = type == "string" ? StringRule(node, gbnf_, budget_)
                                   : NumberRule(node, type == "integer", gbnf_, budget_);
  return {{.own_width = term.width}, std::move(term.text)};
}

SchemaCompiler::Written SchemaCompiler::WriteArray(SchemaNode& node) {
  const SchemaNode::Counts counts = node.ReadCounts("minItems", "maxItems");
  return WriteList(Shape::Kind::kArray, "", IdOf(node.Read("items"), node.PathOf("items")), counts);
}

SchemaCompiler::Written SchemaCompiler::WriteList(Shape::Kind kind, const std::string& label,
                                                  int32_t item, const SchemaNode::Counts& counts) {
  const std::string_view marks = kind == Shape::Kind::kArray ? "[]" : "{}";
  if (counts.max == 0) return {{}, GbnfLiteral(marks)};
  const std::string first = label + rule(item);
  const GbnfTerm others =
      gbnf_.Repeat(gbnf_.Rule(R"(", " )" + first), std::max<int64_t>(counts.min - 1, 0),
                   counts.max ? std::optional(*counts.max - 1) : std::nullopt);
  return {{.kind = kind,
           .own_width = 2,
           .parts = {item},
           .parses_of_part = others.width,
           .has_other_keys = true},
          fmt::format(R"("{}" ({} {}{}) "{}")", marks[0], first, others.text,
                      counts.min == 0 ? R"( | "")" : "", marks[1])};
}

// An object that lists properties gets no others, which is always valid.
SchemaCompiler::Written SchemaCompiler::WriteObject(SchemaNode& node) {
  std::set<std::string> required = ReadRequired(node);
  const Json* listed = node.ReadObject("properties");
  const Json* others = node.Read("additionalProperties");
  const bool closed = others != nullptr && *others == false;
  const auto other_value = [&] {
    return IdOf(closed ? nullptr : others, node.PathOf("additionalProperties"));
  };
  std::vector<Property> properties;
  if (listed != nullptr) {
    for (const auto& [name, value] : listed->items()) {
      properties.push_back(
          {name, IdOf(&value, node.PathOf("properties." + name)), required.erase(name) > 0});
    }
  }
  if (closed && !required.empty()) {
    node.Refuse("required", "names a property that is not allowed", ErrorCode::kInvalidArgument);
  }
  for (const std::string& name : required) properties.push_back({name, other_value(), true});
  if (properties.empty() && !closed && (listed == nullptr || others != nullptr)) {
    return WriteList(Shape::Kind::kObject, AnyStringRule(gbnf_).text + R"( ": " )", other_value(),
                     {});
  }
  return WriteProperties(properties);
}

// From the last property back: `from` matches one or more of those that are left.
SchemaCompiler::Written SchemaCompiler::WriteProperties(const std::vector<Property>& properties) {
  Shape shape{.kind = Shape::Kind::kObject};
  std::string from;
  bool may_end = true;
  int64_t run = 0;
  for (size_t i = properties.size(); i-- > 0;) {
    const auto& [name, value, is_required] = properties[i];
    std::string body = GbnfLiteral(Json(name).dump() + ": ") + " " + rule(value);
    if (!from.empty()) body += fmt::format(R"( (", " {}{}))", from, may_end ? R"( | "")" : "");
    if (!from.empty() && !is_required) body += " | " + from;
    from = gbnf_.Rule(body);
    may_end = may_end && !is_required;
    // Up to the next required property, any of the optional ones may come next.
    run = is_required ? 1 : run + 1;
    shape.own_width = std::max(shape.own_width, run);
  }
  for (const Property& property : properties) {
    shape.parts.push_back(property.value);
    shape.has_other_keys |= !property.required;
    if (!shape.has_other_keys) shape.leading_keys.push_back(property.name);
  }
  return {std::move(shape), fmt::format(R"("{{" {}{} "}}")", from, may_end && run > 0 ? "?" : "")};
}

}  // namespace kvkeep
