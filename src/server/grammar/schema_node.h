// Reads the keywords of one part of a JSON Schema, and remembers which were read: any other is one
// that the grammar does not enforce. A node borrows its schema and its verdict.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>

#include "kvkeep/result.h"
#include "lib/json/json.h"

namespace kvkeep {

// Each has the first thing that is wrong, which is then passed over.
struct Verdict {
  Status enforced;
  // Without it the grammar is of no use even for a schema that is not strict.
  Status within_limits;
};

class SchemaNode {
 public:
  SchemaNode(const Json& schema, std::string path, Verdict& verdict)
      : schema_(schema), path_(std::move(path)), verdict_(verdict) {}

  const Json& schema() const { return schema_; }
  std::string PathOf(std::string_view keyword) const;

  bool Has(std::string_view keyword) const;

  // Null if it is absent, or not of the type.
  const Json* Read(std::string_view keyword);
  const Json* ReadObject(std::string_view keyword);
  const Json* ReadArray(std::string_view keyword);
  const std::string* ReadString(std::string_view keyword);
  std::optional<std::string> ReadDecimal(std::string_view keyword);  // With no exponent.

  struct Counts {
    int64_t min = 0;
    std::optional<int64_t> max;  // Not below `min`.
  };
  Counts ReadCounts(std::string_view min_keyword, std::string_view max_keyword);

  // The message is the keyword's path, or with none the node's, and then `problem`.
  void Refuse(std::string_view keyword, std::string_view problem,
              ErrorCode code = ErrorCode::kUnsupported);
  void RefuseAsOverLimit(std::string_view keyword, std::string_view limit);

  // `beside` is the keyword that was enforced in their place, if any.
  void RefuseUnread(std::string_view beside);

 private:
  const Json& schema_;
  const std::string path_;
  Verdict& verdict_;
  std::set<std::string_view> read_;  // Of string literals.
};

}  // namespace kvkeep
