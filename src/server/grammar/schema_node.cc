#include "server/grammar/schema_node.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>

#include "server/text/utf8.h"

namespace kvkeep {
namespace {

constexpr int64_t kLargestMinimumCount = 1 << 20;
constexpr double kCountThatNoReplyReaches = 1 << 30;

}  // namespace

std::string SchemaNode::PathOf(std::string_view keyword) const {
  if (keyword.empty()) return path_;
  keyword = keyword.substr(0, 96);
  return fmt::format("{}.{}", path_, keyword.substr(0, WholeCharactersLength(keyword)));
}

SchemaNode SchemaNode::Child(const Json& schema, std::string_view keyword) const {
  return InPlaceOfThis({schema, PathOf(keyword), *verdict_});
}

SchemaNode SchemaNode::MemberOfAllOf(size_t index) const {
  const Json& members = *Read("allOf");
  SchemaNode node = Child(members[index], fmt::format("allOf[{}]", index));
  if (all_of_ == nullptr) node.all_of_ = &members;
  node.member_ = node.schema_;
  return node;
}

SchemaNode SchemaNode::InPlaceOfThis(SchemaNode target) const {
  target.all_of_ = all_of_;
  target.member_ = member_;
  return target;
}

const Json* SchemaNode::Read(std::string_view keyword) const {
  const auto found = schema_->find(keyword);
  return found == schema_->end() ? nullptr : &*found;
}

const Json* SchemaNode::ReadObject(std::string_view keyword) const {
  const Json* value = Read(keyword);
  if (value == nullptr || value->is_object()) return value;
  Refuse(keyword, "must be a JSON object", ErrorCode::kInvalidArgument);
  return nullptr;
}

const Json* SchemaNode::ReadArray(std::string_view keyword) const {
  const Json* value = Read(keyword);
  if (value == nullptr || value->is_array()) return value;
  Refuse(keyword, "must be an array", ErrorCode::kInvalidArgument);
  return nullptr;
}

const std::string* SchemaNode::ReadString(std::string_view keyword) const {
  const Json* value = Read(keyword);
  if (value == nullptr) return nullptr;
  if (!value->is_string()) Refuse(keyword, "must be a string", ErrorCode::kInvalidArgument);
  return value->get_ptr<const std::string*>();
}

std::optional<std::string> SchemaNode::ReadDecimal(std::string_view keyword) const {
  const Json* value = Read(keyword);
  if (value == nullptr) return std::nullopt;
  if (value->is_number_integer()) return value->dump();
  if (!value->is_number()) {
    Refuse(keyword, "must be a number", ErrorCode::kInvalidArgument);
    return std::nullopt;
  }
  std::array<char, 512> text{};  // The smallest double has 324 decimals.
  return std::string(
      text.begin(),
      std::to_chars(text.begin(), text.end(), value->get<double>(), std::chars_format::fixed).ptr);
}

CountRange SchemaNode::ReadCounts(std::string_view min_keyword,
                                  std::string_view max_keyword) const {
  const auto read = [&](std::string_view keyword, double fallback) {
    const Json* value = Read(keyword);
    if (value == nullptr) return fallback;
    const double count = value->is_number() ? value->get<double>() : -1;
    if (count >= 0 && count == std::trunc(count)) return count;
    Refuse(keyword, "must be an integer of at least 0", ErrorCode::kInvalidArgument);
    return fallback;
  };
  const double min = read(min_keyword, 0);
  const double max = read(max_keyword, kCountThatNoReplyReaches);
  if (min > kLargestMinimumCount) {
    RefuseAsOverLimit(min_keyword, std::to_string(kLargestMinimumCount));
    return {};
  }
  if (min > max) {
    Refuse(min_keyword, fmt::format("is over '{}'", max_keyword), ErrorCode::kInvalidArgument);
    return {};
  }
  CountRange counts{.min = static_cast<int64_t>(min)};
  if (max < kCountThatNoReplyReaches) counts.max = static_cast<int64_t>(max);
  return counts;
}

void SchemaNode::Refuse(std::string_view keyword, std::string_view problem, ErrorCode code) const {
  if (!verdict_->enforced) return;
  const std::string path = PathOf(keyword);
  verdict_->enforced = Fail(code, fmt::format("'{}' {}.", path, problem), path);
}

void SchemaNode::RefuseAsOverLimit(std::string_view keyword, std::string_view limit) const {
  const std::string path = PathOf(keyword);
  verdict_->within_limits = Fail(ErrorCode::kInvalidArgument,
                                 fmt::format("'{}' is over the limit of {}.", path, limit), path);
}

CountRange ReadCounts(const SchemaNodes& nodes, std::string_view min_keyword,
                      std::string_view max_keyword) {
  CountRange all;
  for (const SchemaNode& node : nodes) {
    const CountRange counts = node.ReadCounts(min_keyword, max_keyword);
    all.min = std::max(all.min, counts.min);
    if (counts.max) all.max = std::min(all.max.value_or(*counts.max), *counts.max);
  }
  return all;
}

}  // namespace kvkeep
