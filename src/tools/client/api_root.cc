#include "tools/client/api_root.h"

#include <fmt/format.h>

#include "lib/base/strings.h"

namespace kvkeep {

Result<std::string> ApiRoot(std::string_view url, std::string_view key_flag) {
  url = Trim(url);
  // The messages leave out the URL, which may hold a secret.
  if (url.find_first_of("@?#") != std::string_view::npos) {
    return Fail(
        ErrorCode::kInvalidArgument,
        fmt::format("the URL must have no user, query or fragment; give a key with {}", key_flag));
  }
  std::string scheme = "http";
  if (const size_t end = url.find("://"); end != std::string_view::npos) {
    scheme = url.substr(0, end);
    scheme = ToLower(scheme);
    url.remove_prefix(end + 3);
  }
  if ((scheme != "http" && scheme != "https") || url.empty() || url.starts_with('/')) {
    return Fail(ErrorCode::kInvalidArgument,
                "the URL must be like http://HOST:PORT or https://HOST");
  }
  while (url.ends_with('/')) url.remove_suffix(1);
  for (const std::string_view route : {"/chat/completions", "/completions"}) {
    if (url.ends_with(route)) {
      return fmt::format("{}://{}", scheme, url.substr(0, url.size() - route.size()));
    }
  }
  const bool has_version = url.find("/v1") != std::string_view::npos;
  return fmt::format("{}://{}{}", scheme, url, has_version ? "" : "/v1");
}

}  // namespace kvkeep
