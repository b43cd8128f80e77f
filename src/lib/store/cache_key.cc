#include "lib/store/cache_key.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <string>
#include <string_view>
#include <system_error>

#include "lib/base/files.h"
#include "lib/base/strings.h"
#include "lib/store/cipher.h"

namespace kvkeep {
namespace {

constexpr size_t kMinFileBytes = 32;
constexpr size_t kMaxFileBytes = 4096;
// Fewer than kMinFileBytes, since 32 random bytes may hold a few that look like spaces.
constexpr size_t kMinKeyBytes = 24;

}  // namespace

Result<Digest> ReadCacheKey(const std::filesystem::path& file) {
  Result<std::string> text = ReadSmallFile(file, kMaxFileBytes);
  if (!text) return Fail(text.error());
  const size_t file_bytes = text->size();
  if (file_bytes > 5 && text->starts_with("\xFF\xFE") && (*text)[3] == 0 && (*text)[5] == 0) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("the cache key in {} is UTF-16; save it as UTF-8", file.string()));
  }
  if (text->starts_with(kByteOrderMark)) text->erase(0, kByteOrderMark.size());
  std::erase_if(*text, [](char c) { return c == ' ' || c == '\t' || c == '\r' || c == '\n'; });
  if (file_bytes < kMinFileBytes || text->size() < kMinKeyBytes) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("the cache key in {} is shorter than {} bytes; `openssl rand -hex 32` "
                            "prints a good one",
                            file.string(), kMinFileBytes));
  }
  if (std::ranges::all_of(*text, [](unsigned char c) { return std::isxdigit(c) != 0; })) {
    *text = ToLower(*text);
  }
  return Hasher().Add("cache_key", *text).Finish();
}

Result<Digest> ReadOrMakeCacheKey(const std::filesystem::path& file) {
  std::error_code ignored;
  if (!std::filesystem::exists(file, ignored)) {
    // Of two servers that start together, both read the key of the one that wrote first.
    const Status made = WritePrivateFile(file, ToHex(RandomSecret()) + "\n", IfPresent::kKeep);
    if (!made) return Fail(made.error());
  }
  return ReadCacheKey(file);
}

}  // namespace kvkeep
