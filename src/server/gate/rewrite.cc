#include "server/gate/rewrite.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <vector>

#include "base/trim.h"
#include "json/field.h"
#include "server/gated_fields.h"

namespace kvkeep {
namespace {

// In valid JSON, the place of the quote that closes the string which opens at `open`.
size_t StringEnd(std::string_view text, size_t open) {
  size_t i = open + 1;
  while (text[i] != '"') i += text[i] == '\\' ? 2 : 1;
  return i;
}

// The text of each `"name": value` of a valid JSON object. Printing the parsed values instead would
// change numbers that no double holds, such as a bound in a tool's schema.
std::vector<std::string_view> Members(std::string_view object) {
  std::vector<std::string_view> members;
  size_t start = object.find('{') + 1;
  for (size_t i = start, depth = 1; depth > 0; ++i) {
    const char letter = object[i];
    if (letter == '"') i = StringEnd(object, i);
    if (letter == '{' || letter == '[') ++depth;
    if (letter == '}' || letter == ']') --depth;
    if (depth == 0 || (depth == 1 && letter == ',')) {
      const std::string_view member = Trim(object.substr(start, i - start));
      if (!member.empty()) members.push_back(member);
      start = i + 1;
    }
  }
  return members;
}

// With its escapes decoded, as the upstream would read it.
std::string NameOf(std::string_view member) {
  return ParseJson(member.substr(0, StringEnd(member, 0) + 1))->get<std::string>();
}

// In hexadecimal, because vLLM refuses a salt with `/` in it, or of more than 128 characters.
std::string TenantSalt(const Digest& key, std::string_view tenant, std::string_view own_salt) {
  return ToHex(
      Hasher().Add("gate_salt_key", key).Add("tenant", tenant).Add("salt", own_salt).Finish());
}

}  // namespace

Result<Rewritten> Rewrite(std::string_view body, std::string_view tenant, const Digest& key) {
  const Result<Json> document = ParseJson(body);
  if (!document) return Fail(document.error());
  const Field root(*document);
  Rewritten rewritten{.body = "{", .priority = ReadPriority(root.Required())};
  const bool is_flex = root["service_tier"].String() == "flex";
  const std::string own_salt = ReadCacheSalt(root);
  if (const Status valid = root.status(); !valid) return Fail(valid.error());

  for (const std::string_view member : Members(body)) {
    const std::string name = NameOf(member);
    if (name == "cache_salt" || name == "priority" || (is_flex && name == "service_tier")) continue;
    rewritten.body.append(member).push_back(',');
  }
  rewritten.body += fmt::format(R"("cache_salt":"{}"}})", TenantSalt(key, tenant, own_salt));
  return rewritten;
}

}  // namespace kvkeep
