#include "kvkeep/kv_format.h"

#include <algorithm>
#include <array>
#include <utility>

#include "lib/base/strings.h"

namespace kvkeep {
namespace {

using TypeName = std::pair<std::string_view, KvType>;

// A type's first name is the one that is printed.
constexpr auto kTypeNames = std::to_array<TypeName>({{"f16", KvType::kF16},
                                                     {"fp8", KvType::kFp8},
                                                     {"int8", KvType::kInt8},
                                                     {"int4", KvType::kInt4},
                                                     {"auto", KvType::kF16},
                                                     {"fp16", KvType::kF16},
                                                     {"float16", KvType::kF16},
                                                     {"fp8_e4m3", KvType::kFp8}});

std::optional<KvType> ParseKvType(std::string_view text) {
  const auto* found = std::ranges::find(kTypeNames, ToLower(Trim(text)), &TypeName::first);
  return found == kTypeNames.end() ? std::nullopt : std::optional(found->second);
}

std::string KvTypeName(KvType type) {
  return std::string(std::ranges::find(kTypeNames, type, &TypeName::second)->first);
}

}  // namespace

std::optional<KvFormat> ParseKvFormat(std::string_view text) {
  const size_t slash = text.find('/');
  const std::optional<KvType> keys = ParseKvType(text.substr(0, slash));
  const std::optional<KvType> values =
      slash == std::string_view::npos ? keys : ParseKvType(text.substr(slash + 1));
  if (!keys || !values) return std::nullopt;
  return KvFormat{*keys, *values};
}

std::string KvFormatName(KvFormat format) {
  if (format.keys == format.values) return KvTypeName(format.keys);
  return KvTypeName(format.keys) + "/" + KvTypeName(format.values);
}

}  // namespace kvkeep
