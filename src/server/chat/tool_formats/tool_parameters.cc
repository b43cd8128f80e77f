#include "server/chat/tool_formats/tool_parameters.h"

#include <algorithm>
#include <array>
#include <deque>
#include <initializer_list>
#include <nlohmann/json.hpp>
#include <set>
#include <string_view>
#include <utility>

namespace kvkeep {
namespace {

constexpr size_t kMaxReferencesInTool = 1024;
// Subschemas read for one parameter. Past that it may be anything.
constexpr int32_t kMaxSubschemasRead = 64;
constexpr size_t kMaxListedStrings = 256;
constexpr size_t kMaxToolReferenceBytes = 1024;
// Keywords, types, constants and parts read for one tool. Past that a parameter may be anything.
constexpr int64_t kReadsPerTool = 8192;
constexpr int64_t kReadsPerSchemaValue = 16;

constexpr std::array<std::pair<std::string_view, JsonTypes>, 7> kTypesByName = {
    {{"string", kStringType},
     {"number", kNumberType},
     {"integer", kNumberType},
     {"boolean", kBooleanType},
     {"null", kNullType},
     {"array", kArrayType},
     {"object", kObjectType}}};

JsonTypes TypeNamed(std::string_view name) {
  for (const auto& [each, type] : kTypesByName) {
    if (each == name) return type;
  }
  return kEveryType;
}

bool IsAnnotationKey(std::string_view key) {
  constexpr std::array<std::string_view, 11> kKeys = {
      "$comment",   "$defs",       "$id",      "$schema",  "default", "definitions",
      "deprecated", "description", "examples", "readOnly", "title"};
  return std::ranges::count(kKeys, key) > 0;
}

// The first keyword that constrains a value, and is none of these. `schema` is an object.
std::string_view KeywordBesides(const Json& schema, std::initializer_list<std::string_view> known) {
  for (auto member = schema.begin(); member != schema.end(); ++member) {
    const std::string_view key = member.key();
    if (!IsAnnotationKey(key) && std::ranges::count(known, key) == 0) return key;
  }
  return "";
}

const Json* MemberOf(const Json& schema, std::string_view key) {
  const auto found = schema.find(key);
  return found == schema.end() ? nullptr : &*found;
}

int64_t CountSchemaValues(const Json& value) {
  int64_t count = 1;
  if (!value.is_structured()) return count;
  for (const Json& member : value) count += CountSchemaValues(member);
  return count;
}

// What it takes to read an object, short of its subschemas.
int64_t ReadsOfSubschema(const Json& schema) {
  size_t reads = 1 + schema.size();
  if (const Json* types = MemberOf(schema, "type")) reads += types->size();
  const Json* values = MemberOf(schema, "enum");
  if (values != nullptr && values->size() <= kMaxListedStrings) reads += values->size();
  return static_cast<int64_t>(reads);
}

// A schema that has only `properties` allows others too, but its tool would not read them.
bool IsExtensible(const Json& object) {
  for (const char* keyword : {"patternProperties", "allOf", "anyOf", "oneOf", "if"}) {
    if (object.contains(keyword)) return true;
  }
  const Json* others = MemberOf(object, "additionalProperties");
  return others != nullptr && *others != false;
}

void AllowAnything(ToolParameter& parameter) {
  parameter.types = kEveryType;
  parameter.takes_other_strings = true;
}

void AllowConstant(const Json& value, ToolParameter& parameter) {
  parameter.types |= TypeNamed(value.type_name());
  parameter.lists_booleans |= value.is_boolean();
  if (value.is_string()) parameter.listed_strings.emplace_back(value.get_ref<const std::string&>());
  parameter.is_plain &= value.is_string() || value.is_null();
}

void AllowTypes(const Json& schema, ToolParameter& parameter) {
  JsonTypes types = 0;
  if (const Json* listed = MemberOf(schema, "type")) {
    // A single value is a list of itself.
    for (const Json& name : *listed) {
      types |= name.is_string() ? TypeNamed(name.get_ref<const std::string&>()) : TypeNamed("");
    }
    parameter.is_plain &= (types & ~(kStringType | kNullType)) == 0;
  } else if (schema.contains("properties")) {
    types = kObjectType;
  } else if (schema.contains("items")) {
    types = kArrayType;
  }
  if (types == 0) types = kEveryType;
  parameter.types |= types;
  parameter.takes_other_strings |= (types & kStringType) != 0;
  parameter.is_plain &= KeywordBesides(schema, {"type"}).empty();
}

void AllowConstants(const Json& schema, ToolParameter& parameter) {
  const std::string_view keyword = schema.contains("const") ? "const" : "enum";
  const Json* values = MemberOf(schema, keyword);
  parameter.is_plain &= KeywordBesides(schema, {keyword, "type"}).empty();
  if (keyword == "const") return AllowConstant(*values, parameter);
  if (parameter.listed_strings.size() + values->size() > kMaxListedStrings) {
    parameter.is_plain = false;
    parameter.lists_booleans = true;
    return AllowTypes(schema, parameter);
  }
  for (const Json& value : *values) AllowConstant(value, parameter);
}

std::set<std::string> RequiredNames(const Json& object) {
  std::set<std::string> required;
  const Json* names = MemberOf(object, "required");
  if (names == nullptr) return required;
  for (const Json& name : *names) {
    if (name.is_string()) required.insert(name.get<std::string>());
  }
  return required;
}

// Adds the places of a schema's references. The keys of a map are names, and not keywords.
void FindReferences(Json& value, bool is_map, std::vector<Json*>& references, int64_t& budget) {
  budget -= 1 + (value.is_string() ? std::ssize(value.get_ref<const std::string&>()) / 32 : 0);
  if (!value.is_structured()) return;
  for (auto member = value.begin(); member != value.end(); ++member) {
    const std::string_view keyword =
        value.is_object() && !is_map ? member.key() : std::string_view();
    if (value.is_object()) budget -= std::ssize(member.key()) / 32;
    if (keyword == "$ref") references.push_back(&*member);
    const size_t found = references.size();
    FindReferences(*member, keyword == "properties", references, budget);
    const bool is_data = keyword == "const" || keyword == "enum" || IsAnnotationKey(keyword);
    if (is_data) references.resize(found);
  }
}

// They were copied, so they come out of `budget` all the same.
void DropLabels(Json& schema, int64_t& budget) {
  for (const char* key : {"description", "title", "default"}) {
    if (!schema.contains(key)) continue;
    std::vector<Json*> ignored;
    FindReferences(schema[key], /*is_map=*/false, ignored, budget);
    schema.erase(key);
  }
}

}  // namespace

ToolParameters::ToolParameters(const JsonSchema& parameters) : root_(parameters.schema) {
  const Json* object = root_;
  // pydantic writes a recursive model as a reference.
  if (object != nullptr && object->contains("$ref") &&
      KeywordBesides(*object, {"$ref", "type"}).empty()) {
    if (const Json* target = Resolve((*object)["$ref"])) object = target;
  }
  if (object == nullptr || !object->is_object()) return;
  other_keyword_ =
      KeywordBesides(*object, {"type", "properties", "required", "additionalProperties"});
  if (object->value("type", Json("object")) != "object") other_keyword_ = "type";

  std::set<std::string> required = RequiredNames(*object);
  const Json* properties = MemberOf(*object, "properties");
  const Json* others = MemberOf(*object, "additionalProperties");
  lists_properties_ = properties != nullptr && properties->is_object();
  takes_others_ = IsExtensible(*object) || (others == nullptr && !lists_properties_);
  if (lists_properties_) {
    for (const auto& [name, schema] : properties->items()) {
      list_.push_back({.name = name, .schema = &schema, .is_required = required.erase(name) > 0});
    }
  }
  for (const std::string& name : required) {
    list_.push_back({.name = name, .schema = others, .is_required = true});
  }
  reads_left_ = kReadsPerTool + kReadsPerSchemaValue * CountSchemaValues(*root_);
  for (ToolParameter& parameter : list_) {
    int32_t steps = kMaxSubschemasRead;
    if (parameter.schema != nullptr) Read(*parameter.schema, parameter, steps);
    if (parameter.types == 0) AllowAnything(parameter);
  }
}

const Json* ToolParameters::Resolve(const Json& reference) {
  if (!reference.is_string()) return nullptr;
  const auto& text = reference.get_ref<const std::string&>();
  if (text.size() > kMaxToolReferenceBytes) return nullptr;
  if (const auto known = resolved_.find(text); known != resolved_.end()) return known->second;
  if (!text.starts_with('#') || resolved_.size() == kMaxReferencesInTool) return nullptr;
  const Json*& target = resolved_[text];
  try {
    target = &root_->at(Json::json_pointer(text.substr(1)));
  } catch (const Json::exception&) {
    target = nullptr;
  }
  return target;
}

void ToolParameters::Read(const Json& schema, ToolParameter& parameter, int32_t& steps) {
  const auto give_up = [&] {
    AllowAnything(parameter);
    parameter.is_plain = false;
  };
  if (schema == true) return AllowAnything(parameter);
  if (--steps < 0 || reads_left_ < 0) return give_up();
  if (!schema.is_object() || schema.size() > kMaxListedStrings) return give_up();
  reads_left_ -= ReadsOfSubschema(schema);
  if (const Json* reference = MemberOf(schema, "$ref")) {
    parameter.is_plain &= KeywordBesides(schema, {"$ref"}).empty();
    const Json* target = Resolve(*reference);
    return target == nullptr ? give_up() : Read(*target, parameter, steps);
  }
  if (schema.contains("const") || schema.contains("enum")) return AllowConstants(schema, parameter);
  for (const std::string_view keyword : {"anyOf", "oneOf", "allOf"}) {
    const Json* parts = MemberOf(schema, keyword);
    if (parts == nullptr || schema.contains("type")) continue;
    const bool is_union = keyword == "anyOf" || parts->size() == 1;
    parameter.is_plain &= is_union && KeywordBesides(schema, {keyword}).empty();
    return ReadParts(*parts, parameter, steps);
  }
  AllowTypes(schema, parameter);
}

void ToolParameters::ReadParts(const Json& parts, ToolParameter& parameter, int32_t& steps) {
  reads_left_ -= static_cast<int64_t>(parts.size());
  for (auto part = parts.begin(); part != parts.end() && steps >= 0; ++part) {
    // zod's way to write a value that is absent.
    if (part->size() != 1 || !part->contains("not")) Read(*part, parameter, steps);
  }
}

std::optional<Json> ToolParameters::Extract(const ToolParameter& parameter, int64_t& budget) {
  if (budget <= 0) return std::nullopt;
  if (parameter.schema == nullptr) return Json::object();
  std::deque<Json> copies;  // The parameter's schema, and then each that it leads to.
  copies.push_back(*parameter.schema);
  // Without labels, most parameters have the same schema as some other, and share its rules.
  DropLabels(copies[0], budget);
  std::map<const Json*, size_t> places;
  for (size_t i = 0; i < copies.size(); ++i) {
    std::vector<Json*> references;
    FindReferences(copies[i], /*is_map=*/false, references, budget);
    for (Json* reference : references) {
      const Json* target = Resolve(*reference);
      if (target == nullptr || budget <= 0) return std::nullopt;
      const auto [place, is_new] = places.try_emplace(target, copies.size());
      if (is_new) {
        std::vector<Json*> later;
        FindReferences(copies.emplace_back(*target), /*is_map=*/false, later, budget);
      }
      *reference = "#/$defs/" + std::to_string(place->second);
    }
  }
  Json whole = std::move(copies[0]);
  if (copies.size() > 1 && !whole.is_object()) return std::nullopt;
  for (size_t i = 1; i < copies.size(); ++i) {
    if (i == 1) whole["$defs"] = Json::object();
    whole["$defs"][std::to_string(i)] = std::move(copies[i]);
  }
  return whole;
}

void OpenExtensibleObjects(Json& schema) {
  if (!schema.is_structured()) return;
  const Json* listed = MemberOf(schema, "properties");
  const bool lists_none =
      listed != nullptr && listed->empty() && !schema.contains("additionalProperties");
  if (schema.contains("patternProperties") ||
      (listed != nullptr && (lists_none || IsExtensible(schema)))) {
    schema = Json{{"type", schema.value("type", Json("object"))},
                  {"$defs", schema.value("$defs", Json::object())}};
  }
  for (auto member = schema.begin(); member != schema.end(); ++member) {
    const std::string_view keyword = schema.is_object() ? member.key() : std::string_view();
    if (keyword == "properties") {
      for (Json& property : *member) OpenExtensibleObjects(property);
    } else if (keyword != "const" && keyword != "enum") {
      OpenExtensibleObjects(*member);
    }
  }
}

Json SchemaOfTypes(JsonTypes types) {
  Json names = Json::array();
  for (const auto& [name, type] : kTypesByName) {
    if ((types & type) != 0 && name != "integer") names.push_back(name);
  }
  return {{"type", std::move(names)}};
}

}  // namespace kvkeep
