#include "tools/gate/rewrite.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <vector>

#include "lib/base/strings.h"
#include "lib/json/field.h"
#include "server/http/tenants.h"

namespace kvkeep {
namespace {

// In valid JSON, the place of the quote that closes the string which opens at `open`.
size_t StringEnd(std::string_view text, size_t open) {
  size_t i = open + 1;
  while (text[i] != '"') i += text[i] == '\\' ? 2 : 1;
  return i;
}

// The text of each `"name": value` of a valid JSON object, or of each item of an array. Printing
// the parsed values instead would change numbers that no double holds, such as a bound in a tool's
// schema.
std::vector<std::string_view> Members(std::string_view object) {
  std::vector<std::string_view> members;
  size_t start = object.find_first_of("{[") + 1;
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

std::string_view MemberValue(std::string_view member) {
  return Trim(member.substr(member.find(':', StringEnd(member, 0)) + 1));
}

// The values of a name in what may be an object. Parsers differ on which of several counts, so
// each is treated as if it did.
std::vector<std::string_view> ValuesOf(std::string_view value, std::string_view name) {
  std::vector<std::string_view> values;
  if (!value.starts_with('{')) return values;
  for (const std::string_view member : Members(value)) {
    if (NameOf(member) == name) values.push_back(MemberValue(member));
  }
  return values;
}

std::vector<std::string_view> ItemsOf(std::string_view value) {
  return value.starts_with('[') ? Members(value) : std::vector<std::string_view>();
}

// What a URL names may change, so only the upstream, which fetches it, can name that.
bool HasInlineMedia(const Json& part) {
  const auto has_data_url = [&](const char* name) {
    const auto media = part.find(name);
    if (media == part.end()) return false;
    const Json& url = media->contains("url") ? media->at("url") : *media;
    return url.is_string() && ToLower(url.get_ref<const std::string&>().substr(0, 5)) == "data:";
  };
  return std::ranges::any_of(std::array{"image_url", "audio_url", "video_url"}, has_data_url) ||
         (part.contains("input_audio") && part.at("input_audio").contains("data"));
}

// vLLM takes any JSON value but null for a `uuid`.
std::string ScopedPart(std::string_view text, std::string_view salt) {
  const Json part = ParseJson(text).value();
  const bool is_named = part.contains("uuid") && !part.at("uuid").is_null();
  const bool gets_name = is_named || (part.is_object() && HasInlineMedia(part));
  if (!gets_name && !part.contains("uuid")) return std::string(text);
  std::vector<std::string_view> members = Members(text);
  std::erase_if(members, [](std::string_view member) { return NameOf(member) == "uuid"; });
  Hasher hasher;
  hasher.Add("salt", salt);
  if (is_named) {
    hasher.Add("uuid", ToText(part.at("uuid")));
  } else {
    hasher.Add("part", text);
  }
  const std::string uuid = fmt::format(R"("uuid":"{}")", ToHex(hasher.Finish()));
  if (gets_name) members.push_back(uuid);
  return fmt::format("{{{}}}", fmt::join(members, ","));
}

// A member of the body, with its parts scoped if it is `messages`.
std::string ScopedMember(std::string_view member, std::string_view salt) {
  if (NameOf(member) != "messages") return std::string(member);
  std::string scoped;
  size_t copied = 0;
  for (const std::string_view message : ItemsOf(MemberValue(member))) {
    for (const std::string_view content : ValuesOf(message, "content")) {
      for (const std::string_view part : ItemsOf(content)) {
        const size_t start = part.data() - member.data();
        scoped.append(member.substr(copied, start - copied)).append(ScopedPart(part, salt));
        copied = start + part.size();
      }
    }
  }
  return scoped.append(member.substr(copied));
}

// A list of token ids is one prompt. The counts must be plain integers, since vLLM would also read
// a string as one.
int64_t CountSequences(const Field& body) {
  int64_t prompts = 0;
  for (const Field& field : {body["prompt"], body["prompt_embeds"]}) {
    if (!field.present()) continue;
    const bool is_batch = field.is_array() && !std::ranges::all_of(*field.json(), &Json::is_number);
    prompts += is_batch ? std::ssize(*field.json()) : 1;
  }
  return std::max<int64_t>(prompts, 1) *
         std::max(body["n"].Integer(1, INT32_MAX).value_or(1),
                  body["best_of"].Integer(1, INT32_MAX).value_or(1));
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
  Rewritten rewritten{
      .body = "{", .priority = ReadPriority(root.Required()), .sequences = CountSequences(root)};
  const bool is_flex = root["service_tier"].String() == "flex";
  const std::string salt = TenantSalt(key, tenant, ReadCacheSalt(root));
  if (const Status valid = root.status(); !valid) return Fail(valid.error());

  for (const std::string_view member : Members(body)) {
    const std::string name = NameOf(member);
    if (name == "cache_salt" || name == "priority" || (is_flex && name == "service_tier")) continue;
    rewritten.body.append(ScopedMember(member, salt)).push_back(',');
  }
  rewritten.body += fmt::format(R"("cache_salt":"{}"}})", salt);
  return rewritten;
}

Result<std::string> ScopeMedia(std::string_view body, std::string_view tenant, const Digest& key) {
  const Result<Json> document = ParseJson(body);
  if (!document) return Fail(document.error());
  const Field root(*document);
  const std::string salt = TenantSalt(key, tenant, ReadCacheSalt(root.Required()));
  if (const Status valid = root.status(); !valid) return Fail(valid.error());

  std::vector<std::string> members;
  for (const std::string_view member : Members(body)) members.push_back(ScopedMember(member, salt));
  return fmt::format("{{{}}}", fmt::join(members, ","));
}

}  // namespace kvkeep
