// A tool's schema as a list of parameters, for formats that write arguments one by one. Its work is
// linear in the schema's size, whatever its references do. It borrows the schema.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "lib/json/json.h"
#include "server/chat/reply_syntax.h"
#include "server/grammar/schema_grammar.h"

namespace kvkeep {

struct ToolParameter {
  std::string name;
  const Json* schema = nullptr;  // Null for any value.
  bool is_required = false;
  JsonTypes types = 0;
  std::vector<std::string_view> listed_strings;  // By `enum` or `const`, in the schema.
  bool takes_other_strings = false;
  bool lists_booleans = false;
  // The fields above say all that the schema does.
  bool is_plain = true;

  // Where a format writes strings with no quotes: whether this one's are. A grammar can hold only
  // JSON to any other keyword, so under `strict` they then have quotes.
  bool IsWrittenAsText(bool strict) const {
    return (types & kStringType) != 0 && (is_plain || !strict);
  }
};

class ToolParameters {
 public:
  explicit ToolParameters(const JsonSchema& parameters);

  const std::vector<ToolParameter>& list() const { return list_; }
  bool lists_properties() const { return lists_properties_; }
  bool takes_others() const { return takes_others_; }
  // A keyword of the object itself that the list does not capture. Empty if there is none.
  const std::string& other_keyword() const { return other_keyword_; }

  // A parameter's schema with what it refers to, so that it stands alone. Each value that is copied
  // comes out of `budget`. Nothing once that is spent, or if a reference leads nowhere.
  std::optional<Json> Extract(const ToolParameter& parameter, int64_t& budget);

 private:
  const Json* Resolve(const Json& reference);  // Null if it leads nowhere.
  void Read(const Json& schema, ToolParameter& parameter, int32_t& steps);
  void ReadParts(const Json& parts, ToolParameter& parameter, int32_t& steps);

  const Json* root_;
  int64_t reads_left_ = 0;  // For all the parameters, since they may share subschemas.
  std::map<std::string, const Json*> resolved_;
  std::vector<ToolParameter> list_;
  bool lists_properties_ = false;
  bool takes_others_ = true;
  std::string other_keyword_;
};

// The compiler gives an object no properties but those that it lists. This takes the list from each
// object that is meant to have others, so that a grammar refuses no argument that a tool takes.
void OpenExtensibleObjects(Json& schema);

// The schema of any value of these types.
Json SchemaOfTypes(JsonTypes types);

}  // namespace kvkeep
