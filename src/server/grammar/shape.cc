#include "server/grammar/shape.h"

#include <algorithm>
#include <map>
#include <utility>

namespace kvkeep {
namespace {

using ShapeIds = std::vector<int32_t>;

// Objects are told apart by no more of their properties than these.
constexpr size_t kMaxDiscriminators = 16;

class WidthCheck {
 public:
  WidthCheck(const std::vector<Shape>& shapes, WorkBudget& budget)
      : shapes_(shapes),
        budget_(budget),
        alternatives_(shapes.size()),
        ambiguities_(shapes.size()),
        widths_(shapes.size()) {}

  tl::expected<int64_t, int32_t> Run() {
    const auto count = static_cast<int32_t>(shapes_.size());
    for (int32_t id = 0; id < count; ++id) {
      std::optional<ShapeIds> found = Alternatives(shapes_, id);
      if (!found || !budget_.Spend(std::ssize(*found))) return tl::unexpected(id);
      alternatives_[id] = std::move(*found);
    }
    for (int32_t id = 0; id < count; ++id) {
      if (shapes_[id].kind == Shape::Kind::kChoice) FindAmbiguities(id);
      if (!budget_.Spend(1)) return tl::unexpected(id);
    }
    // Widths only grow, so this ends, even if shapes hold each other.
    for (bool changed = true; std::exchange(changed, false);) {
      for (int32_t id = count; id-- > 0;) {
        const int64_t width = WidthOf(id);
        if (width > kMaxGrammarWidth || !budget_.Spend(1)) return tl::unexpected(id);
        changed |= std::exchange(widths_[id], width) != width;
      }
    }
    return widths_[0];
  }

 private:
  bool IsScalar(int32_t id) const {
    budget_.Spend(std::ssize(alternatives_[id]));
    return std::ranges::all_of(alternatives_[id], [&](int32_t each) {
      return shapes_[each].kind == Shape::Kind::kScalar;
    });
  }

  void FindAmbiguities(int32_t id) {
    std::map<Shape::Kind, ShapeIds> by_kind;
    for (const int32_t each : alternatives_[id]) by_kind[shapes_[each].kind].push_back(each);
    ambiguities_[id] = {by_kind[Shape::Kind::kArray]};
    SplitByKey(by_kind[Shape::Kind::kObject], 0, ambiguities_[id]);
  }

  // `objects` may all still be parsed after their first `index` properties.
  void SplitByKey(const ShapeIds& objects, size_t index, std::vector<ShapeIds>& ambiguities) const {
    std::map<std::string, ShapeIds> by_key;
    for (const int32_t id : objects) {
      const Shape& object = shapes_[id];
      if (index < std::min(object.leading_keys.size(), kMaxDiscriminators)) {
        budget_.Spend(std::ssize(object.leading_keys[index]));
        by_key[object.leading_keys[index]].push_back(id);
      } else if (object.has_other_keys || index < object.leading_keys.size()) {
        return ambiguities.push_back(objects);
      }
    }
    // Different keys part them at once. Under one key, only constants that differ can.
    for (const auto& [key, alike] : by_key) {
      const auto is_scalar = [&](int32_t id) { return IsScalar(shapes_[id].parts[index]); };
      if (alike.size() == 1 || !std::ranges::all_of(alike, is_scalar)) {
        ambiguities.push_back(alike);
        continue;
      }
      for (const ShapeIds& part : SplitByValue(alike, index))
        SplitByKey(part, index + 1, ambiguities);
    }
  }

  // Splits them only if each lists its values, and any two lists are equal or share nothing.
  std::vector<ShapeIds> SplitByValue(const ShapeIds& objects, size_t index) const {
    std::map<std::set<std::string>, ShapeIds> by_values;
    for (const int32_t id : objects) {
      const ShapeIds& kinds = alternatives_[shapes_[id].parts[index]];
      const std::set<std::string>& values = shapes_[kinds[0]].constants;
      for (const std::string& value : values) budget_.Spend(8 + std::ssize(value));
      if (kinds.size() > 1 || values.empty() || !budget_.Spend(1)) return {objects};
      by_values[values].push_back(id);
    }
    std::set<std::string> seen;
    std::vector<ShapeIds> groups;
    for (const auto& [values, group] : by_values) {
      for (const std::string& value : values) {
        if (!seen.insert(value).second) return {objects};
      }
      groups.push_back(group);
    }
    return groups;
  }

  // Until its first nested value.
  int64_t OpeningWidth(int32_t id) const {
    const Shape& shape = shapes_[id];
    int64_t width = shape.own_width;
    for (size_t i = 0; i < std::min(shape.leading_keys.size(), kMaxDiscriminators); ++i) {
      if (!IsScalar(shape.parts[i])) break;
      width = std::max(width, widths_[shape.parts[i]]);
    }
    return width;
  }

  int64_t WidthOf(int32_t id) const {
    const Shape& shape = shapes_[id];
    budget_.Spend(std::ssize(shape.parts) + std::ssize(alternatives_[id]));
    int64_t width = 0;
    if (shape.kind != Shape::Kind::kChoice) {
      for (const int32_t part : shape.parts) width = std::max(width, widths_[part]);
      int64_t keys = 0;
      for (const int32_t key : shape.key_parts) keys += widths_[key];
      return std::max(shape.own_width, std::max(width, keys) * shape.parses_of_part);
    }
    // All alternatives are parsed at the start, but only ambiguous ones go on together.
    for (const int32_t each : alternatives_[id]) width += OpeningWidth(each);
    for (const ShapeIds& group : ambiguities_[id]) {
      int64_t together = 0;
      for (const int32_t each : group) together += widths_[each];
      width = std::max(width, together);
    }
    return width;
  }

  const std::vector<Shape>& shapes_;
  WorkBudget& budget_;
  std::vector<ShapeIds> alternatives_;
  // For a choice: groups of its alternatives that can be inside a nested value together.
  std::vector<std::vector<ShapeIds>> ambiguities_;
  std::vector<int64_t> widths_;
};

}  // namespace

std::optional<std::vector<int32_t>> Alternatives(const std::vector<Shape>& shapes, int32_t id) {
  std::vector<int32_t> found;
  std::vector<int32_t> pending = {id};
  for (int64_t listed = 1; !pending.empty();) {
    const int32_t next = pending.back();
    pending.pop_back();
    if (shapes[next].kind != Shape::Kind::kChoice) {
      found.push_back(next);
      continue;
    }
    listed += std::ssize(shapes[next].parts);
    if (listed > kMaxGrammarWidth) return std::nullopt;
    pending.insert(pending.end(), shapes[next].parts.begin(), shapes[next].parts.end());
  }
  return found;
}

tl::expected<int64_t, int32_t> MeasureWidth(const std::vector<Shape>& shapes, WorkBudget& budget) {
  return WidthCheck(shapes, budget).Run();
}

}  // namespace kvkeep
