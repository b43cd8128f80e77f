// Reads the keywords of one part of a JSON Schema. A node borrows its schema and its verdict.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "kvkeep/result.h"
#include "lib/json/json.h"

namespace kvkeep {

// Each has the first thing that is wrong, which is then passed over.
struct Verdict {
  Status enforced;
  // Without it the grammar is of no use even for a schema that is not strict.
  Status within_limits;
};

struct CountRange {
  int64_t min = 0;
  std::optional<int64_t> max;

  bool is_empty() const { return max && min > *max; }
};

class SchemaNode {
 public:
  SchemaNode(const Json& schema, std::string path, Verdict& verdict)
      : schema_(&schema), path_(std::move(path)), verdict_(&verdict) {}

  const Json& schema() const { return *schema_; }
  std::string PathOf(std::string_view keyword) const;
  SchemaNode Child(const Json& schema, std::string_view keyword) const;
  SchemaNode MemberOfAllOf(size_t index) const;
  // `target`, which this refers to, as a part of the same `allOf`.
  SchemaNode InPlaceOfThis(SchemaNode target) const;
  // Whether they come from different members of one `allOf`.
  bool IsIntersectedWith(const SchemaNode& other) const {
    return all_of_ == other.all_of_ && member_ != other.member_;
  }

  bool Has(std::string_view keyword) const { return Read(keyword) != nullptr; }

  // Null if it is absent, or not of the type.
  const Json* Read(std::string_view keyword) const;
  const Json* ReadObject(std::string_view keyword) const;
  const Json* ReadArray(std::string_view keyword) const;
  const std::string* ReadString(std::string_view keyword) const;
  std::optional<std::string> ReadDecimal(std::string_view keyword) const;  // With no exponent.
  CountRange ReadCounts(std::string_view min_keyword, std::string_view max_keyword) const;

  // The message is the keyword's path, or with none the node's, and then `problem`.
  void Refuse(std::string_view keyword, std::string_view problem,
              ErrorCode code = ErrorCode::kUnsupported) const;
  void RefuseAsOverLimit(std::string_view keyword, std::string_view limit) const;

 private:
  const Json* schema_;
  std::string path_;
  Verdict* verdict_;
  const Json* all_of_ = nullptr;  // The outermost that it is in.
  const Json* member_ = nullptr;  // Of the innermost.
};

// Parts that one value must all fit.
using SchemaNodes = std::vector<SchemaNode>;

// What all of them allow. Only those of different nodes can leave it empty.
CountRange ReadCounts(const SchemaNodes& nodes, std::string_view min_keyword,
                      std::string_view max_keyword);

}  // namespace kvkeep
