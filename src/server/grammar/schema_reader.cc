#include "server/grammar/schema_reader.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "server/grammar/scalar_rules.h"

namespace kvkeep {
namespace {

constexpr size_t kMaxEnumValues = 2048;
constexpr int64_t kStepsPerSubschema = 48;

constexpr std::array<std::string_view, 7> kJsonTypeNames = {"array",  "boolean", "integer", "null",
                                                            "number", "object",  "string"};
constexpr std::array<std::string_view, 10> kUnenforcedKeywords = {
    "$dynamicRef",      "$recursiveRef",        "contains",         "contentSchema",
    "dependencies",     "dependentRequired",    "dependentSchemas", "if",
    "unevaluatedItems", "unevaluatedProperties"};

bool HasValidType(const SchemaNode& node) {
  const Json* listed = node.Read("type");
  if (listed == nullptr) return false;
  const auto is_type = [](const Json& name) {
    return name.is_string() &&
           std::ranges::count(kJsonTypeNames, name.get_ref<const std::string&>()) > 0;
  };
  if (!listed->empty() && listed->size() <= kJsonTypeNames.size() && !listed->is_object() &&
      std::all_of(listed->begin(), listed->end(), is_type)) {
    return true;
  }
  node.Refuse("type", "must name types of JSON Schema", ErrorCode::kInvalidArgument);
  return false;
}

// With no `type`, those that the keywords speak of, or else all.
std::set<std::string_view> ReadTypes(const SchemaNodes& nodes) {
  std::set<std::string_view> types(kJsonTypeNames.begin(), kJsonTypeNames.end());
  bool is_typed = false;
  for (const SchemaNode& node : nodes) {
    if (!HasValidType(node)) continue;
    is_typed = true;
    std::erase_if(types, [&](std::string_view type) { return !TakesType(node.schema(), type); });
  }
  std::set<std::string_view> spoken;
  for (const SchemaNode& node : nodes) {
    for (auto member = node.schema().begin(); !is_typed && member != node.schema().end();
         ++member) {
      const auto type = types.find(TypeLimitedBy(member.key()));
      if (type != types.end()) spoken.insert(*type);
    }
  }
  if (types.contains("number")) types.erase("integer");
  return spoken.empty() ? types : spoken;
}

bool HasValue(const ValueGraph& graph, const ValueNode& node) {
  using enum ValueNode::Kind;
  const auto has_value = [&](int32_t id) { return graph[id].has_value; };
  if (node.kind == kChoice) return std::ranges::any_of(node.parts, has_value);
  if (node.counts.is_empty()) return false;
  int64_t available = 0;
  for (const auto& [name, value, required] : node.properties) {
    if (required && !has_value(value)) return false;
    available += has_value(value) ? 1 : 0;
  }
  available += std::ranges::find_if_not(node.parts, has_value) - node.parts.begin();
  if (available >= node.counts.min) return true;
  return available == std::ssize(node.parts) &&
         std::ranges::any_of(node.members, [&](const ValueNode::Member& member) {
           return has_value(member.value) && (member.key < 0 || has_value(member.key));
         });
}

// Draft 7 writes `prefixItems` as a list in `items`, and the rest in `additionalItems`.
struct ItemKeywords {
  std::string_view first;
  std::string_view rest;
};

ItemKeywords ItemKeywordsOf(const SchemaNode& node) {
  const Json* items = node.Read("items");
  if (items == nullptr || !items->is_array()) return {"prefixItems", "items"};
  if (node.Has("prefixItems")) node.Refuse("items", "must not be a list beside 'prefixItems'");
  return {"items", "additionalItems"};
}

SchemaNodes RulesOfItem(const SchemaNodes& nodes, size_t index) {
  SchemaNodes rules;
  for (const SchemaNode& node : nodes) {
    const auto [first, rest] = ItemKeywordsOf(node);
    if (const Json* listed = node.ReadArray(first); listed != nullptr && index < listed->size()) {
      rules.push_back(node.Child((*listed)[index], fmt::format("{}[{}]", first, index)));
    } else if (const Json* other = node.Read(rest)) {
      rules.push_back(node.Child(*other, rest));
    }
  }
  return rules;
}

}  // namespace

SchemaReader::SchemaReader(const SchemaNode& root, Options options, Gbnf& gbnf,
                           SchemaBudgets& budgets)
    : root_(root),
      options_(options),
      gbnf_(gbnf),
      budgets_(budgets),
      checker_(root.schema(), budgets.automata) {
  static const Json object = {{"type", "object"}};
  SchemaNodes nodes = {root};
  if (options.root_is_object && !HasValidType(root)) nodes.push_back(root.Child(object, ""));
  IdOf(nodes, root.PathOf(""));
}

bool SchemaReader::ReadNext() {
  if (unread_.empty()) {
    FindValues();
    return false;
  }
  auto entry = unread_.extract(unread_.begin());
  ValueNode node = Read(entry.key(), std::move(entry.mapped()));
  node.path = std::move(graph_[entry.key()].path);
  graph_[entry.key()] = std::move(node);
  return true;
}

// Parts mostly come after what holds them, so few passes are needed.
void SchemaReader::FindValues() {
  for (bool changed = true; std::exchange(changed, false);) {
    for (size_t id = graph_.size(); id-- > 0 && budgets_.structure.Spend(1);) {
      ValueNode& node = graph_[id];
      if (node.has_value) continue;
      budgets_.structure.Spend(std::ssize(node.parts) + std::ssize(node.properties));
      changed |= node.has_value = HasValue(graph_, node);
    }
  }
}

void SchemaReader::CheckExclusions() {
  for (const auto& [id, rule, own] : exclusions_) {
    const Json& others = *rule.owner.Read(rule.keyword);
    const auto is_apart = [&](const Json& other) {
      return &other == own || checker_.Excludes(other, graph_, id);
    };
    if (own == nullptr ? is_apart(others) : std::all_of(others.begin(), others.end(), is_apart)) {
      continue;
    }
    return rule.owner.Refuse(
        rule.keyword, own == nullptr
                          ? "cannot be enforced here"
                          : "cannot be enforced, since a value may fit two of its schemas. Tell "
                            "them apart by a required constant, or use 'anyOf'");
  }
}

void SchemaReader::Include(const SchemaNode& node, Demands& demands, int32_t& parts_left) {
  if (--parts_left < 0 ||
      !budgets_.structure.Spend(kStepsPerSubschema + 4 * std::ssize(node.schema()) +
                                std::ssize(node.PathOf("")) / 8)) {
    if (parts_left != -1) return;
    return node.RefuseAsOverLimit(
        "", fmt::format("{} schemas for one value, or is its own alternative", kMaxPartsOfValue));
  }
  if (!IncludeOwnKeywords(node, demands)) return;
  if (const Json* reference = node.Read("$ref")) {
    Include(Target(node, *reference), demands, parts_left);
  }
  for (const std::string_view keyword : {"allOf", "anyOf", "oneOf"}) {
    const Json* parts = node.ReadArray(keyword);
    if (parts == nullptr) continue;
    if (parts->empty()) {
      node.Refuse(keyword, "must not be empty", ErrorCode::kInvalidArgument);
    } else if (keyword != "allOf") {
      demands.unions.push_back({node, keyword});
    }
    for (size_t i = 0; keyword == "allOf" && i < parts->size() && parts_left >= 0; ++i) {
      Include(node.MemberOfAllOf(i), demands, parts_left);
    }
  }
}

// False if there is no more to read in it. A node of annotations is left out, so that all the
// references to one schema come to the same node.
bool SchemaReader::IncludeOwnKeywords(const SchemaNode& node, Demands& demands) {
  const Json& schema = node.schema();
  const Json* negated = node.Read("not");
  if (schema == false || (negated != nullptr && (*negated == true || *negated == Json::object()))) {
    demands.is_impossible = true;
    return false;
  }
  if (!schema.is_object()) {
    if (schema != true) node.Refuse("", "must be a schema", ErrorCode::kInvalidArgument);
    return false;
  }
  bool limits = false;
  for (auto member = schema.begin(); member != schema.end(); ++member) {
    limits |= !TypeLimitedBy(member.key()).empty();
    if (std::ranges::count(kUnenforcedKeywords, member.key()) > 0) {
      node.Refuse(member.key(), "is a keyword that cannot be enforced");
    }
  }
  const auto is_same = [&](const SchemaNode& other) { return &other.schema() == &schema; };
  if (limits && std::ranges::none_of(demands.nodes, is_same)) demands.nodes.push_back(node);
  return true;
}

SchemaNode SchemaReader::Target(const SchemaNode& node, const Json& reference) {
  static const Json anything = true;
  const Json* target = checker_.Resolve(reference);
  if (target == nullptr) {
    node.Refuse("$ref", "must name a part of the same schema, from '#'");
    return node.Child(anything, "");
  }
  const auto& text = reference.get_ref<const std::string&>();
  std::string steps = text.substr(std::min<size_t>(2, text.size()), 256);
  std::ranges::replace(steps, '/', '.');
  return node.InPlaceOfThis(root_.Child(*target, steps));
}

int32_t SchemaReader::IdOf(const SchemaNodes& nodes, const std::string& path) {
  return IdOf(nodes, path, Demands());
}

// A node is only queued here, and once. So references may form a cycle, and nothing recurses.
int32_t SchemaReader::IdOf(const SchemaNodes& nodes, const std::string& path, Demands demands) {
  int32_t parts_left =
      kMaxPartsOfValue - static_cast<int32_t>(demands.nodes.size() + demands.unions.size());
  parts_left = std::max(parts_left, 0);
  for (const SchemaNode& node : nodes) Include(node, demands, parts_left);
  if (demands.is_impossible) return Add({.path = path});
  std::vector<const Json*> key;
  for (const SchemaNode& node : demands.nodes) key.push_back(&node.schema());
  key.push_back(nullptr);
  for (const auto& [owner, keyword] : demands.unions) key.push_back(owner.Read(keyword));
  key.insert(key.end(), demands.tags.begin(), demands.tags.end());
  const auto [entry, added] = ids_.try_emplace(std::move(key));
  if (!added) return entry->second;
  entry->second = Add({.path = nodes.empty() ? path : nodes[0].PathOf("")});
  unread_[entry->second] = std::move(demands);
  return entry->second;
}

int32_t SchemaReader::Add(ValueNode node) {
  budgets_.structure.Spend(kStepsPerSubschema + std::ssize(node.path) / 8);
  graph_.push_back(std::move(node));
  return static_cast<int32_t>(graph_.size() - 1);
}

ValueNode SchemaReader::Read(int32_t id, Demands demands) {
  const std::string path = graph_[id].path;
  const auto lists_properties = [](const SchemaNode& node) { return node.Has("properties"); };
  if (!demands.unions.empty() && std::ranges::any_of(demands.nodes, lists_properties)) {
    has_unions_of_object_ = true;
    if (options_.skips_unions_of_object) demands.unions.clear();
  }
  if (!demands.unions.empty()) return ReadUnion(std::move(demands), path);
  for (const SchemaNode& node : demands.nodes) {
    budgets_.structure.Spend(kStepsPerSubschema + 8 * std::ssize(node.schema()));
  }
  const std::set<std::string_view> types = ReadTypes(demands.nodes);
  for (const SchemaNode& node : demands.nodes) {
    if (node.Has("const") || node.ReadArray("enum") != nullptr) {
      return ReadConstants(demands.nodes, node);
    }
  }
  for (const SchemaNode& node : demands.nodes) {
    if (node.Has("not")) exclusions_.push_back({id, {node, "not"}});
  }
  if (types.size() == 1) return ReadType(demands, *types.begin(), path);
  ValueNode choice;
  for (const std::string_view type : types) {
    ValueNode part = ReadType(demands, type, path);
    part.path = path;
    choice.parts.push_back(Add(std::move(part)));
  }
  return choice;
}

ValueNode SchemaReader::ReadUnion(Demands demands, const std::string& path) {
  const Union first = demands.unions.front();
  demands.unions.erase(demands.unions.begin());
  // pydantic needs the tag, though it does not list one that has a default as required.
  const Json* discriminator = first.owner.Read("discriminator");
  if (discriminator != nullptr && discriminator->contains("propertyName")) {
    const Json* tag = &(*discriminator)["propertyName"];
    if (tag->is_string() && std::ranges::count(demands.tags, tag) == 0) demands.tags.push_back(tag);
    has_tags_ = true;
  }
  int64_t steps_to_copy = std::ssize(demands.tags);
  for (const SchemaNode& node : demands.nodes) steps_to_copy += 8 + std::ssize(node.PathOf("")) / 8;
  for (const Union& each : demands.unions) {
    steps_to_copy += 8 + std::ssize(each.owner.schema()) + std::ssize(each.owner.PathOf("")) / 8;
  }
  ValueNode choice;
  const Json& alternatives = *first.owner.Read(first.keyword);
  for (size_t i = 0; i < alternatives.size() && budgets_.structure.Spend(steps_to_copy); ++i) {
    const SchemaNode alternative =
        first.owner.Child(alternatives[i], fmt::format("{}[{}]", first.keyword, i));
    choice.parts.push_back(IdOf({alternative}, path, demands));
    if (first.keyword == "oneOf") {
      exclusions_.push_back({choice.parts.back(), first, &alternatives[i]});
    }
  }
  return choice;
}

ValueNode SchemaReader::ReadConstants(const SchemaNodes& nodes, const SchemaNode& source) {
  const std::string_view keyword = source.Has("const") ? "const" : "enum";
  const Json& listed = *source.Read(keyword);
  const size_t count = keyword == "const" ? 1 : listed.size();
  if (count > kMaxEnumValues) {
    source.RefuseAsOverLimit(keyword, fmt::format("{} values", kMaxEnumValues));
    return {};
  }
  ValueNode constants{.kind = ValueNode::Kind::kConstants};
  for (size_t i = 0; i < count && budgets_.structure.Spend(8 * std::ssize(nodes)); ++i) {
    const Json& value = keyword == "const" ? listed : listed[i];
    SchemaFit fit = SchemaFit::kYes;
    for (const SchemaNode& node : nodes) {
      fit = std::min(fit, checker_.FitsOwnKeywords(value, node.schema()));
    }
    if (fit == SchemaFit::kUnknown) {
      source.Refuse(keyword, "cannot be checked against the keywords beside it");
    }
    if (fit != SchemaFit::kNo) constants.constants.push_back(&value);
  }
  if (!constants.constants.empty()) return constants;
  if (nodes.size() > 1) return {};
  source.Refuse(keyword, "must have a value of the schema's type", ErrorCode::kInvalidArgument);
  return {.parts = {IdOf({}, source.PathOf(keyword))}};
}

ValueNode SchemaReader::ReadType(const Demands& demands, std::string_view type,
                                 const std::string& path) {
  using enum ValueNode::Kind;
  static const Json words = {nullptr, true, false};
  if (type == "array") return ReadArray(demands.nodes, path);
  if (type == "object") return ReadObject(demands, path);
  if (type == "null") return {.kind = kConstants, .constants = {&words[0]}};
  if (type == "boolean") return {.kind = kConstants, .constants = {&words[1], &words[2]}};
  const auto write = [&](const SchemaNodes& nodes) {
    return type == "string" ? StringRule(nodes, gbnf_, budgets_.automata)
                            : NumberRule(nodes, type == "integer", gbnf_, budgets_.automata);
  };
  const std::optional<GbnfTerm> term = write(demands.nodes);
  if (!term) return {};
  return {.kind = type == "string" ? kString : kNumber,
          .term = *term,
          .is_open = term->text == write({})->text};
}

// A tuple has all its items unless `minItems` says otherwise, and no others that have no schema:
// zod leaves out both limits, but keeps to them.
ValueNode SchemaReader::ReadArray(const SchemaNodes& nodes, const std::string& path) {
  ValueNode array{.kind = ValueNode::Kind::kArray,
                  .counts = ReadCounts(nodes, "minItems", "maxItems")};
  size_t listed = 0;
  bool has_min = false;
  for (const SchemaNode& node : nodes) {
    const Json* first = node.ReadArray(ItemKeywordsOf(node).first);
    if (first != nullptr) listed = std::max(listed, first->size());
    has_min |= node.Has("minItems");
    const Json* unique = node.Read("uniqueItems");
    array.is_unique |= unique != nullptr && *unique != false;
  }
  listed = std::min<size_t>(listed, array.counts.max.value_or(INT64_MAX));
  for (size_t i = 0; i < listed && budgets_.structure.Spend(8 * std::ssize(nodes)); ++i) {
    array.parts.push_back(IdOf(RulesOfItem(nodes, i), path));
  }
  if (!has_min) array.counts.min = std::ssize(array.parts);
  const SchemaNodes rest = RulesOfItem(nodes, SIZE_MAX);
  if (listed == 0 || !rest.empty() || array.counts.min > std::ssize(array.parts)) {
    array.members.push_back({.value = IdOf(rest, path)});
  }
  return array;
}

}  // namespace kvkeep
