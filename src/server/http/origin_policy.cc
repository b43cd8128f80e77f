#include "server/http/origin_policy.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <ranges>
#include <utility>

#include "lib/base/loopback.h"
#include "lib/base/strings.h"

namespace kvkeep {
namespace {

// The host of `host[:port]` or `[address][:port]`, as base/loopback.h takes it. Empty if malformed.
std::string HostOfAuthority(std::string_view authority) {
  std::string host = ToLower(authority);
  if (ParseIpAddress(host)) return host;
  const size_t colon = host.find_last_not_of("0123456789");
  if (colon != std::string::npos && host[colon] == ':') host.resize(colon);
  if (host.starts_with('[') && host.ends_with(']')) {
    host = host.substr(1, host.size() - 2);
    return ParseIpAddress(host) ? host : "";
  }
  if (host.ends_with('.')) host.pop_back();
  const auto in_name = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '-' || c == '.' || c == '_';
  };
  return std::ranges::all_of(host, in_name) ? host : "";
}

// As a browser writes it: in lower case, with no default port and no final slash. Empty if it is
// not `scheme://host[:port]`.
std::string NormalOrigin(std::string_view text) {
  std::string origin = ToLower(text);
  if (origin.ends_with('/')) origin.pop_back();
  const size_t end = origin.find("://");
  if (end == 0 || end == std::string::npos || HostOfAuthority(origin.substr(end + 3)).empty()) {
    return "";
  }
  if ((origin.starts_with("http:") && origin.ends_with(":80")) ||
      (origin.starts_with("https:") && origin.ends_with(":443"))) {
    origin.resize(origin.rfind(':'));
  }
  return origin;
}

// Behind a proxy that rewrites `Host`, only the browser knows that the page is the server's own.
// No script can set the header in which it says so.
bool IsOwnOrigin(std::string_view origin, const HttpRequest& request, bool has_tls) {
  const std::string host = ToLower(request.Header("host"));
  const std::string lower = ToLower(origin);
  return (!has_tls && lower == "http://" + host) || lower == "https://" + host ||
         request.Header("sec-fetch-site") == "same-origin";
}

// An image or a script that another site's page embeds is fetched with no `Origin`.
bool IsEmbeddedElsewhere(const HttpRequest& request) {
  const std::string_view site = request.Header("sec-fetch-site");
  return (site == "cross-site" || site == "same-site") && request.Header("origin").empty() &&
         request.Header("sec-fetch-mode") != "navigate";
}

Result<std::set<std::string>> ReadAllowed(const std::vector<std::string>& lists,
                                          std::string (*normalise)(std::string_view),
                                          std::string_view advice) {
  std::set<std::string> allowed;
  for (const std::string& list : lists) {
    for (const auto part : std::views::split(list, ',')) {
      const std::string_view entry = Trim({part.begin(), part.end()});
      std::string normal = entry == "*" ? "*" : normalise(entry);
      if (normal.empty()) {
        return Fail(ErrorCode::kInvalidArgument, fmt::format("{}, or *; not {:?}", advice, entry));
      }
      allowed.insert(std::move(normal));
    }
  }
  return allowed;
}

}  // namespace

Result<OriginPolicy> OriginPolicy::Create(const OriginOptions& options) {
  auto origins = ReadAllowed(options.allowed_origins, NormalOrigin,
                             "--allowed-origins takes origins such as https://app.example:8443");
  if (!origins) return Fail(origins.error());
  auto hosts = ReadAllowed(options.allowed_hosts, HostOfAuthority,
                           "--allowed-hosts takes names such as llm.example");
  if (!hosts) return Fail(hosts.error());
  OriginPolicy policy;
  policy.origins_ = std::move(*origins);
  policy.hosts_ = std::move(*hosts);
  policy.hosts_.insert(HostOfAuthority(options.listen_host));
  policy.is_loopback_ = options.is_loopback;
  policy.needs_key_ = options.needs_key;
  policy.has_tls_ = options.has_tls;
  return policy;
}

std::optional<std::string> OriginPolicy::Refusal(const HttpRequest& request) const {
  // A page has no key unless its user gave it one, and must ask before it can send it.
  if (needs_key_ && !IsPreflight(request)) return std::nullopt;
  for (const auto& [name, value] : request.headers) {
    if (name == "host" && !needs_key_ && !AllowsHost(value)) {
      return fmt::format(
          "This server has no API key, so it does not answer as {:?}. Start it with a key, or "
          "with that name in --allowed-hosts.",
          value);
    }
    if (name == "origin" && !IsOwnOrigin(value, request, has_tls_) && !ListsOrigin(value)) {
      return fmt::format(
          "A web page at {:?} may call this server only if --allowed-origins lists it.", value);
    }
  }
  if (IsEmbeddedElsewhere(request)) return "Another site's page may not embed this server.";
  return std::nullopt;
}

HttpHeaders OriginPolicy::CorsHeaders(const HttpRequest& request) const {
  if (origins_.empty()) return {};
  HttpHeaders headers = {{"Vary", "Origin"}};
  const std::string_view origin = request.Header("origin");
  if (!origin.empty() && ListsOrigin(origin)) {
    headers.emplace_back("Access-Control-Allow-Origin", origin);
    headers.emplace_back("Access-Control-Expose-Headers", "*");
  }
  return headers;
}

// Nobody can rebind an address, and behind NAT the server cannot know its own.
bool OriginPolicy::AllowsHost(std::string_view header) const {
  if (header.empty() || hosts_.contains("*")) return true;
  const std::string host = HostOfAuthority(header);
  return !host.empty() &&
         (hosts_.contains(host) || IsLoopbackHost(host) || (!is_loopback_ && ParseIpAddress(host)));
}

bool OriginPolicy::ListsOrigin(std::string_view header) const {
  return origins_.contains("*") || origins_.contains(NormalOrigin(header));
}

bool IsPreflight(const HttpRequest& request) {
  return request.method == "OPTIONS" && !request.Header("origin").empty() &&
         !request.Header("access-control-request-method").empty();
}

// The headers are named one by one, since `*` does not cover `Authorization`.
HttpResponse PreflightResponse(const HttpRequest& request) {
  return {.status = 204,
          .headers = {{"Access-Control-Allow-Methods", "GET, POST, DELETE"},
                      {"Access-Control-Allow-Headers",
                       std::string(request.Header("access-control-request-headers"))},
                      {"Access-Control-Allow-Private-Network", "true"},
                      {"Access-Control-Max-Age", "600"}}};
}

}  // namespace kvkeep
