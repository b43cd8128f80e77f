// The part of SchemaReader that reads objects.
#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "server/grammar/schema_reader.h"

namespace kvkeep {
namespace {

constexpr size_t kMaxKeyPatterns = 8;

bool IsClosed(const SchemaNode& node) {
  const Json* others = node.Read("additionalProperties");
  return others != nullptr && *others == false;
}

// What the nodes say of one property.
struct PropertyRules {
  std::string name;
  std::map<size_t, const Json*> listed;  // By the node's index.
  bool required = false;
};

// In the order in which they are listed, and then those that are only required.
std::vector<PropertyRules> ListProperties(const SchemaNodes& nodes,
                                          const std::vector<const Json*>& tags,
                                          WorkBudget& budget) {
  std::vector<PropertyRules> properties;
  std::map<std::string_view, size_t> places;
  const auto named = [&](const std::string& name) -> PropertyRules& {
    budget.Spend(8 + std::ssize(name) / 8);
    const auto [entry, added] = places.try_emplace(name, properties.size());
    if (added) properties.push_back({name});
    return properties[entry->second];
  };
  for (size_t i = 0; i < nodes.size(); ++i) {
    const Json* listed = nodes[i].ReadObject("properties");
    if (listed == nullptr) continue;
    for (auto member = listed->begin(); member != listed->end(); ++member) {
      named(member.key()).listed[i] = &*member;
    }
  }
  for (const SchemaNode& node : nodes) {
    const Json* required = node.ReadArray("required");
    for (size_t i = 0; required != nullptr && i < required->size(); ++i) {
      if (const auto* name = (*required)[i].get_ptr<const std::string*>()) {
        named(*name).required = true;
      } else {
        node.Refuse("required", "must hold only strings", ErrorCode::kInvalidArgument);
      }
    }
  }
  for (const Json* tag : tags) named(tag->get_ref<const std::string&>()).required = true;
  return properties;
}

// zod writes an intersection as an `allOf` of objects that each forbid the other's properties. No
// value is valid under that, and what zod takes is an object with the properties of both.
bool IsIntersectionOfClosed(const SchemaNodes& nodes,
                            const std::vector<PropertyRules>& properties) {
  std::vector<const SchemaNode*> closed;
  for (const SchemaNode& node : nodes) {
    if (!node.Has("properties")) continue;
    const auto is_joined = [&](const SchemaNode* other) { return node.IsIntersectedWith(*other); };
    if (!IsClosed(node) || !std::ranges::all_of(closed, is_joined)) return false;
    closed.push_back(&node);
  }
  return std::ranges::any_of(properties, [&](const PropertyRules& property) {
    return property.required && !property.listed.empty() && property.listed.size() < closed.size();
  });
}

// No grammar counts properties, so some of the optional ones are dropped here. Those that
// `minProperties` needs become required once it is known which have a value.
void KeepAtMost(int64_t count, ValueNode& object) {
  int64_t room =
      count - std::ranges::count(object.properties, true, &ValueNode::Property::required);
  if (room < 0) {
    object = {};
    return;
  }
  std::vector<ValueNode::Property> kept;
  for (ValueNode::Property& property : object.properties) {
    if (property.required || room-- > 0) kept.push_back(std::move(property));
  }
  object.properties = std::move(kept);
}

std::set<std::string> KeyPatterns(const SchemaNodes& nodes) {
  std::set<std::string> patterns;
  for (const SchemaNode& node : nodes) {
    const Json* listed = node.ReadObject("patternProperties");
    if (listed == nullptr) continue;
    if (patterns.size() + listed->size() > kMaxKeyPatterns) {
      node.Refuse("patternProperties",
                  fmt::format("cannot be enforced with over {} patterns", kMaxKeyPatterns));
      return {};
    }
    for (auto member = listed->begin(); member != listed->end(); ++member) {
      patterns.insert(member.key());
    }
  }
  return patterns;
}

// For a key that matches `pattern` and no other, or with null, none.
SchemaNodes RulesOfMember(const SchemaNodes& nodes, const std::string* pattern) {
  SchemaNodes rules;
  for (const SchemaNode& node : nodes) {
    const Json* listed = node.ReadObject("patternProperties");
    if (pattern != nullptr && listed != nullptr && listed->contains(*pattern)) {
      rules.push_back(node.Child((*listed)[*pattern], "patternProperties." + *pattern));
    } else if (const Json* others = node.Read("additionalProperties")) {
      rules.push_back(node.Child(*others, "additionalProperties"));
    }
  }
  return rules;
}

}  // namespace

// An object that lists properties gets no others, which is always valid.
ValueNode SchemaReader::ReadObject(const Demands& demands, const std::string& path) {
  const SchemaNodes& nodes = demands.nodes;
  std::vector<PropertyRules> properties = ListProperties(nodes, demands.tags, budgets_.structure);
  const auto lists_all = [](const SchemaNode& node) {
    return node.ReadObject("properties") != nullptr && !node.Has("additionalProperties") &&
           !node.Has("patternProperties") && !node.Has("minProperties");
  };
  if (properties.empty() && std::ranges::none_of(nodes, lists_all)) return ReadMap(nodes, path);
  if (options_.tags_lead && !demands.tags.empty()) {
    std::ranges::stable_partition(properties, [&](const PropertyRules& property) {
      return property.name == demands.tags[0]->get_ref<const std::string&>();
    });
  }
  const bool is_intersection = IsIntersectionOfClosed(nodes, properties);
  ValueNode object{.kind = ValueNode::Kind::kObject,
                   .counts = ReadCounts(nodes, "minProperties", "maxProperties")};
  for (const auto& [name, listed, required] : properties) {
    if (!budgets_.structure.Spend((8 + std::ssize(name) / 8) * std::ssize(nodes))) break;
    SchemaNodes rules;
    for (size_t i = 0; i < nodes.size(); ++i) {
      const SchemaNode& node = nodes[i];
      if (listed.contains(i)) rules.push_back(node.Child(*listed.at(i), "properties." + name));
      const bool is_forbidden = nodes.size() == 1 && required && listed.empty() && IsClosed(node) &&
                                !node.Has("patternProperties");
      if (is_forbidden) {
        node.Refuse("required", "names a property that is not allowed",
                    ErrorCode::kInvalidArgument);
      }
      AddUnlistedRules(node, name, listed.contains(i),
                       is_forbidden || (is_intersection && !listed.empty()), rules);
    }
    object.properties.push_back({name, IdOf(rules, path), required});
  }
  if (object.counts.max) KeepAtMost(*object.counts.max, object);
  return object;
}

// No key is valid under a number's schema. pydantic and zod mean that number in quotes.
bool SchemaReader::HasNumbersForKeys(const SchemaNode& node) {
  const Json* names = node.Read("propertyNames");
  if (names == nullptr) return false;
  Demands demands;
  int32_t parts_left = kMaxPartsOfValue;
  Include(node.Child(*names, "propertyNames"), demands, parts_left);
  return std::ranges::any_of(demands.nodes, [](const SchemaNode& part) {
    const Json* type = part.Read("type");
    return type != nullptr && (*type == "integer" || *type == "number");
  });
}

// What `node` asks of a property, apart from its entry in `properties`.
void SchemaReader::AddUnlistedRules(const SchemaNode& node, const std::string& name, bool is_listed,
                                    bool ignores_closing, SchemaNodes& rules) {
  static const Json nothing = false;
  const auto holds = [&](SchemaFit fit, std::string_view keyword) {
    if (fit == SchemaFit::kUnknown) node.Refuse(keyword, "cannot be enforced beside 'properties'");
    return fit;
  };
  const Json* names = node.Read("propertyNames");
  Json key = name;
  if (HasNumbersForKeys(node)) key = ParseJson(name).value_or(key);
  if (names != nullptr && holds(checker_.Fits(key, *names), "propertyNames") == SchemaFit::kNo) {
    rules.push_back(node.Child(nothing, "propertyNames"));
  }
  const Json* patterns = node.ReadObject("patternProperties");
  if (patterns != nullptr && budgets_.structure.Spend(std::ssize(*patterns))) {
    for (auto member = patterns->begin(); member != patterns->end(); ++member) {
      if (holds(checker_.Matches(member.key(), name), "patternProperties") != SchemaFit::kYes) {
        continue;
      }
      rules.push_back(node.Child(*member, "patternProperties." + member.key()));
      is_listed = true;
    }
  }
  const Json* others = node.Read("additionalProperties");
  if (others == nullptr || is_listed || (ignores_closing && *others == false)) return;
  rules.push_back(node.Child(*others, "additionalProperties"));
}

// Beside patterns, other keys come only if they have a schema: pydantic takes none.
ValueNode SchemaReader::ReadMap(const SchemaNodes& nodes, const std::string& path) {
  ValueNode map{.kind = ValueNode::Kind::kMap,
                .counts = ReadCounts(nodes, "minProperties", "maxProperties")};
  map.is_unique = map.counts.min > 1;  // A key that comes twice counts once.
  const std::set<std::string> patterns = KeyPatterns(nodes);
  const auto key_matching = [&](const std::string& pattern) {
    budgets_.structure.Spend(std::ssize(pattern) / 8);
    std::unique_ptr<Json>& schema = key_schemas_[pattern];
    if (schema == nullptr) {
      schema = std::make_unique<Json>(Json{{"type", "string"}});
      if (!pattern.empty()) (*schema)["pattern"] = pattern;
    }
    return (nodes.empty() ? root_ : nodes[0]).Child(*schema, "patternProperties");
  };
  static const Json number = {{"type", "number"}};
  const bool has_numbers =
      patterns.empty() &&
      std::ranges::any_of(nodes, [&](const SchemaNode& node) { return HasNumbersForKeys(node); });
  SchemaNodes rules_of_keys;
  for (const SchemaNode& node : nodes) {
    const Json* names = node.Read("propertyNames");
    if (names != nullptr) rules_of_keys.push_back(node.Child(*names, "propertyNames"));
  }
  const auto add_member = [&](const std::string* pattern) {
    SchemaNodes keys = rules_of_keys;
    keys.push_back(has_numbers ? keys[0].Child(number, "")
                               : key_matching(pattern == nullptr ? "" : *pattern));
    for (const std::string& other : patterns) {
      if (&other != pattern) keys.push_back(key_matching(fmt::format("^(?![^]*({}))", other)));
    }
    map.members.push_back(
        {IdOf(keys, path), IdOf(RulesOfMember(nodes, pattern), path), has_numbers});
  };
  for (const std::string& pattern : patterns) add_member(&pattern);
  if (patterns.empty() || !RulesOfMember(nodes, nullptr).empty()) add_member(nullptr);
  return map;
}

}  // namespace kvkeep
