#include "server/grammar/value_rules.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "server/llama/unique_members.h"
#include "server/text/spaced_json.h"

namespace kvkeep {
namespace {

// A set of listed values needs a rule for each subset to come in any order.
constexpr size_t kMaxValuesInAnyOrder = 8;
constexpr int64_t kMaxRulesOfOrderedSet = 2048;
constexpr size_t kMaxValuesInOrder = 256;

class ValueWriter {
 public:
  ValueWriter(const ValueGraph& graph, bool strict, Gbnf& gbnf, WorkBudget& budget,
              Verdict& verdict)
      : graph_(graph),
        strict_(strict),
        gbnf_(gbnf),
        budget_(budget),
        verdict_(verdict),
        names_(graph.size()),
        shapes_(graph.size()) {}

  ValueRules Write() {
    std::string root = RuleOf(0);
    while (!unwritten_.empty()) {
      const int32_t id = unwritten_.back();
      unwritten_.pop_back();
      const size_t before = gbnf_.text().size();
      gbnf_.Define(names_[id], BodyOf(id, shapes_[id]));
      if (!budget_.Spend(static_cast<int64_t>(gbnf_.text().size() - before))) break;
    }
    return {std::move(root), std::move(shapes_), FindOpenings()};
  }

 private:
  using enum ValueNode::Kind;

  // Strings and numbers that are alike share a rule.
  std::string RuleOf(int32_t id) {
    if (!names_[id].empty()) return names_[id];
    const ValueNode& node = graph_[id];
    if (node.kind == kString || node.kind == kNumber) {
      shapes_[id].own_width = node.term.width;
      return names_[id] = gbnf_.Rule(node.term.text);
    }
    unwritten_.push_back(id);
    return names_[id] = gbnf_.NewName();
  }

  // What a node comes down to, with no choice among them. Only those that have a value.
  std::set<int32_t> LeavesOf(int32_t id) const {
    std::set<int32_t> seen;
    for (std::vector<int32_t> pending = {id}; !pending.empty() && budget_.Spend(4);) {
      const ValueNode& node = graph_[id = pending.back()];
      pending.pop_back();
      if (!node.has_value || !seen.insert(id).second || node.kind != kChoice) continue;
      pending.insert(pending.end(), node.parts.begin(), node.parts.end());
    }
    std::erase_if(seen, [&](int32_t each) { return graph_[each].kind == kChoice; });
    return seen;
  }

  // With no name, `value` is under any key if `in_map`, and else under none.
  void NoteOpenings(int32_t value, const std::string* name, bool in_map, Openings& openings,
                    std::set<int32_t>& nameless) {
    for (const int32_t id : LeavesOf(value)) {
      const ValueNode& node = graph_[id];
      if (std::ranges::any_of(node.constants, &Json::is_structured)) openings.others.insert("[");
      if (node.kind != kArray && node.kind != kMap) continue;
      const std::string text =
          (name == nullptr ? "" : ToText(*name) + ": ") + (node.kind == kArray ? '[' : '{');
      budget_.Spend(std::ssize(text));
      if (const auto held = held_.find(id); held != held_.end()) {
        held->second.texts.insert(text);
        if (name == nullptr) nameless.insert(id);
      } else if (name != nullptr || in_map) {
        openings.others.insert(text);
      }
    }
  }

  Openings FindOpenings() {
    Openings openings;
    std::set<int32_t> nameless;
    const auto note = [&](int32_t value, const std::string* name, bool in_map) {
      NoteOpenings(value, name, in_map, openings, nameless);
    };
    note(0, nullptr, /*in_map=*/false);
    for (size_t id = 0; id < graph_.size(); ++id) {
      const ValueNode& node = graph_[id];
      if (names_[id].empty() || node.kind == kChoice) continue;
      for (const auto& each : node.properties) note(each.value, &each.name, /*in_map=*/false);
      for (const auto& each : node.members) note(each.value, nullptr, node.kind == kMap);
      for (const int32_t item : node.parts) note(item, nullptr, /*in_map=*/false);
    }
    for (auto& [id, held] : held_) {
      if (nameless.contains(id)) held.texts.clear();
      openings.held.push_back(std::move(held));
    }
    return openings;
  }

  std::string BodyOf(int32_t id, Shape& shape) {
    const ValueNode& node = graph_[id];
    if (node.kind == kObject) return Properties(node, shape);
    if (node.kind == kArray || node.kind == kMap) return Container(id, shape);
    if (node.kind == kConstants) {
      std::map<std::string, std::string> texts;
      for (const Json* value : node.constants) {
        const std::string& text = texts.try_emplace(SpacedJson(*value)).first->first;
        shape.constants.insert(text);
        budget_.Spend(std::ssize(text));
      }
      GbnfTerm term = gbnf_.OneOf(texts);
      shape.own_width = term.width;
      return std::move(term.text);
    }
    shape.kind = Shape::Kind::kChoice;
    std::vector<std::string> ways;
    for (const int32_t part : node.parts) {
      if (!graph_[part].has_value) continue;
      shape.parts.push_back(part);
      ways.push_back(RuleOf(part));
    }
    return fmt::to_string(fmt::join(ways, " | "));
  }

  // From the last property back: `from` matches one or more of those that are left.
  std::string Properties(const ValueNode& object, Shape& shape) {
    std::vector<ValueNode::Property> properties = object.properties;
    std::erase_if(properties, [&](const auto& each) { return !graph_[each.value].has_value; });
    int64_t missing =
        object.counts.min - std::ranges::count(properties, true, &ValueNode::Property::required);
    shape.kind = Shape::Kind::kObject;
    for (auto& [name, value, required] : properties) {
      required = required || missing-- > 0;
      shape.parts.push_back(value);
      shape.has_other_keys |= !required;
      if (!shape.has_other_keys) shape.leading_keys.push_back(name);
    }
    std::string from;
    bool may_end = true;
    int64_t run = 0;
    for (size_t i = properties.size(); i-- > 0;) {
      const auto& [name, value, is_required] = properties[i];
      std::string body = GbnfLiteral(ToText(name) + ": ") + " " + RuleOf(value);
      if (!from.empty()) body += fmt::format(R"( (", " {}{}))", from, may_end ? R"( | "")" : "");
      if (!from.empty() && !is_required) body += " | " + from;
      from = gbnf_.Rule(body);
      may_end = may_end && !is_required;
      // Up to the next required property, any of the optional ones may come next.
      run = is_required ? 1 : run + 1;
      shape.own_width = std::max(shape.own_width, run);
    }
    return fmt::format(R"("{{" {}{} "}}")", from, may_end && run > 0 ? "?" : "");
  }

  std::string Container(int32_t id, Shape& shape) {
    const ValueNode& node = graph_[id];
    const bool is_array = node.kind == kArray;
    shape = {.kind = is_array ? Shape::Kind::kArray : Shape::Kind::kObject,
             .own_width = 2,
             .has_other_keys = true};
    std::optional<std::string> list;
    if (node.is_unique && node.counts.max.value_or(2) > 1) list = KeepUnique(id, shape);
    if (!list) list = Members(node, node.counts, shape);
    const std::string bracket =
        held_.contains(id) ? held_[id].rule : GbnfLiteral(is_array ? "[" : "{");
    return fmt::format(R"({} ({}) "{}")", bracket, *list, is_array ? ']' : '}');
  }

  std::vector<std::string> WaysOfMember(const ValueNode& node, Shape& shape) {
    std::vector<std::string> ways;
    for (const auto [key, value, quotes_key] : node.members) {
      if (!graph_[value].has_value || (key >= 0 && !graph_[key].has_value)) continue;
      shape.parts.push_back(value);
      if (key >= 0) shape.key_parts.push_back(key);
      const std::string_view quote = quotes_key ? R"( "\"" )" : "";
      const std::string head = key < 0 ? "" : fmt::format(R"({0}{1}{0} ": " )", quote, RuleOf(key));
      ways.push_back(head + RuleOf(value));
    }
    return ways;
  }

  std::string Members(const ValueNode& node, const CountRange& counts, Shape& shape) {
    const int64_t max = counts.max.value_or(INT64_MAX);
    std::vector<std::string> first;
    for (const int32_t item : node.parts) {
      if (!graph_[item].has_value || std::ssize(first) == max) break;
      shape.parts.push_back(item);
      first.push_back(RuleOf(item));
    }
    const bool takes_more = first.size() == node.parts.size() && std::ssize(first) < max;
    const auto ways = takes_more ? WaysOfMember(node, shape) : std::vector<std::string>();
    std::string list = R"("")";
    if (!ways.empty()) {
      const std::string member = gbnf_.Rule(fmt::to_string(fmt::join(ways, " | ")));
      if (first.empty()) first.push_back(member);
      const int64_t before = std::ssize(first);
      const GbnfTerm others =
          gbnf_.Repeat(gbnf_.Rule(R"(", " )" + member), std::max<int64_t>(counts.min - before, 0),
                       counts.max ? std::optional(max - before) : std::nullopt);
      shape.parses_of_part = others.width;
      list = others.text;
    }
    for (int64_t i = std::ssize(first); i-- > 0;) {
      list = gbnf_.Rule(fmt::format("{}{} {}{}", i > 0 ? R"(", " )" : "", first[i], list,
                                    i < counts.min ? "" : R"( | "")"));
    }
    return list;
  }

  // Returns the list of items if its rules keep them apart. Or else the sampler may.
  std::optional<std::string> KeepUnique(int32_t id, Shape& shape) {
    const ValueNode& node = graph_[id];
    const CountRange& counts = node.counts;
    const bool is_set = node.kind == kArray && node.parts.empty();
    const std::set<int32_t> items = is_set ? LeavesOf(node.members[0].value) : std::set<int32_t>();
    const std::vector<std::string> values = ListedValues(items);
    const auto size = std::ssize(values);
    const int64_t limits = counts.max.value_or(size) < size ? *counts.max : counts.min;
    if (size > 0 && size < counts.min) return Refuse(node);
    if (size > 0 && (values.size() <= kMaxValuesInAnyOrder ||
                     (strict_ && size * (1 + limits) <= kMaxRulesOfOrderedSet))) {
      shape.own_width = size + 1;
      std::map<uint32_t, std::string> rules;
      return values.size() <= kMaxValuesInAnyOrder ? InAnyOrder(values, counts, 0, rules)
                                                   : InOrder(values, counts, limits);
    }
    // Looking ahead for an item that can still differ is slow, and these seldom need it.
    const bool can_grow =
        is_set && std::ranges::all_of(items, [&](int32_t item) { return graph_[item].is_open; });
    if (strict_ || can_grow) {
      held_[id] = {
          .rule = gbnf_.NewName(), .bracket = node.kind == kArray ? '[' : '{', .strict = strict_};
    }
    return std::nullopt;
  }

  std::nullopt_t Refuse(const ValueNode& node) {
    static const Json unread;
    SchemaNode(unread, node.path, verdict_)
        .Refuse(node.kind == kArray ? "uniqueItems" : "minProperties",
                "cannot be enforced here with so many members");
    return std::nullopt;
  }

  // As literals, if the nodes list them all, and they are few.
  std::vector<std::string> ListedValues(const std::set<int32_t>& ids) const {
    std::vector<const Json*> values;
    for (const int32_t id : ids) {
      if (graph_[id].kind != kConstants) return {};
      for (const Json* value : graph_[id].constants) {
        if (value->is_structured() || values.size() == kMaxValuesInOrder ||
            !budget_.Spend(std::ssize(values) + std::ssize(ToText(*value)))) {
          return {};
        }
        const auto is_equal = [&](const Json* other) { return *other == *value; };
        if (std::ranges::none_of(values, is_equal)) values.push_back(value);
      }
    }
    std::vector<std::string> literals;
    literals.reserve(values.size());
    for (const Json* value : values)
      literals.push_back(gbnf_.Rule(GbnfLiteral(SpacedJson(*value))));
    return literals;
  }

  // What may follow the values whose bits are in `used`.
  std::string InAnyOrder(const std::vector<std::string>& values, const CountRange& counts,
                         uint32_t used, std::map<uint32_t, std::string>& rules) {
    std::string& rule = rules[used];
    if (!rule.empty()) return rule;
    const int count = std::popcount(used);
    std::vector<std::string> next;
    for (size_t i = 0; i < values.size() && count != counts.max; ++i) {
      if ((used >> i & 1) != 0) continue;
      next.push_back(values[i] + " " + InAnyOrder(values, counts, used | 1U << i, rules));
    }
    if (next.empty()) return rule = R"("")";
    return rule = gbnf_.Rule(fmt::format("{}({}){}", count > 0 ? R"(", " )" : "",
                                         fmt::join(next, " | "),
                                         count < counts.min ? "" : R"( | "")"));
  }

  // `from[n]` matches one or more of the values that are left, after `n` others. CountRange over
  // `counted` are alike.
  std::string InOrder(const std::vector<std::string>& values, const CountRange& counts,
                      int64_t counted) {
    std::vector<std::string> from(counted + 1);  // Empty if too few are left.
    for (size_t i = values.size(); i-- > 0;) {
      const std::vector<std::string> later = from;
      for (int64_t n = 0; n <= counted && n != counts.max; ++n) {
        std::vector<std::string> after;
        const std::string& more = later[std::min(n + 1, counted)];
        if (!more.empty()) after.push_back(R"(", " )" + more);
        if (n + 1 >= counts.min) after.emplace_back(R"("")");
        if (after.empty()) continue;
        from[n] = gbnf_.Rule(fmt::format("{} ({}){}", values[i], fmt::join(after, " | "),
                                         later[n].empty() ? "" : " | " + later[n]));
      }
    }
    return from[0] + (counts.min == 0 ? R"( | "")" : "");
  }

  const ValueGraph& graph_;
  const bool strict_;
  Gbnf& gbnf_;
  WorkBudget& budget_;
  Verdict& verdict_;
  std::vector<std::string> names_;
  std::vector<Shape> shapes_;
  std::vector<int32_t> unwritten_;
  std::map<int32_t, Openings::Held> held_;
};

}  // namespace

std::string WriteOpenings(const Openings& openings, bool has_unknown_others) {
  std::string rules;
  for (const auto& [rule, bracket, texts, strict] : openings.held) {
    std::string start(1, bracket);
    const auto is_shared = [&](const std::string& text) { return openings.others.contains(text); };
    if (!has_unknown_others && !texts.empty() && !is_shared(start) &&
        std::ranges::none_of(texts, is_shared)) {
      for (const std::string& text : texts) rules += UniqueMembers::Note(text) + '\n';
    } else if (strict) {
      rules += UniqueMembers::Note(UniqueMembers::kMark) + '\n';
      start += UniqueMembers::kMark;
    }
    rules += fmt::format("{} ::= {}\n", rule, GbnfLiteral(start));
  }
  return rules;
}

ValueRules WriteValueRules(const ValueGraph& graph, bool strict, Gbnf& gbnf, WorkBudget& budget,
                           Verdict& verdict) {
  return ValueWriter(graph, strict, gbnf, budget, verdict).Write();
}

}  // namespace kvkeep
