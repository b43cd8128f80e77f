#include "lib/store/remote/url.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <map>
#include <ranges>

#include "lib/base/strings.h"

namespace kvkeep::remote {
namespace {

constexpr size_t kNone = std::string_view::npos;

tl::unexpected<Error> Malformed(std::string_view cause) {
  return Fail(ErrorCode::kInvalidArgument,
              fmt::format("the remote cache's URL {}; the form is "
                          "redis[s]://[[user]:password@]host[:port][/db]",
                          cause));
}

Status ParseScheme(std::string_view text, Url& url) {
  url.scheme = ToLower(text);
  if (url.scheme == "rediss" || url.scheme == "valkeys") url.tls.emplace();
  if (url.tls || url.scheme == "redis" || url.scheme == "valkey") return {};
  return Malformed("must start with redis://, rediss://, valkey:// or valkeys://");
}

Status ParseLogin(std::string_view text, Url& url) {
  if (text.find("?ssl_") != kNone) return Malformed("has an @ in its query (write it as %40)");
  const size_t colon = text.find(':');
  if (colon == kNone) return Malformed("needs a colon before the password");
  const auto user = PercentDecode(text.substr(0, colon));
  const auto password = PercentDecode(text.substr(colon + 1));
  if (!user || !password) return Malformed("has a bad percent escape (write % itself as %25)");
  url.user = *user;
  url.password = *password;
  return {};
}

Status ParseEndpoint(std::string_view text, Url& url) {
  const bool bracketed = text.starts_with('[');
  const size_t host_end = bracketed ? text.find(']') : std::min(text.find(':'), text.size());
  if (host_end == kNone) return Malformed("lacks the ] after an IPv6 address");
  const auto host = PercentDecode(text.substr(0, host_end).substr(bracketed ? 1 : 0));
  const std::string_view rest = text.substr(host_end + (bracketed ? 1 : 0));
  if (std::ranges::count(rest, ':') > 1) return Malformed("needs [] around an IPv6 address");

  std::optional<int> port = Endpoint{}.port;
  if (!rest.empty()) port = rest.starts_with(':') ? ParseNumber(rest.substr(1)) : std::nullopt;
  if (!port || *port < 1 || *port > UINT16_MAX) return Malformed("needs a port from 1 to 65535");
  const auto endpoint = MakeEndpoint(host.value_or(""), *port);
  if (!endpoint) return Malformed("has no valid host");
  url.endpoint = *endpoint;
  return {};
}

// The names are redis-py's, so one URL serves both.
Status ParseQuery(std::string_view text, Url& url) {
  if (!url.tls) return Malformed("takes a query only with rediss:// or valkeys://");
  const std::map<std::string_view, std::string*> files = {{"ssl_ca_certs", &url.tls->ca},
                                                          {"ssl_certfile", &url.tls->certificate},
                                                          {"ssl_keyfile", &url.tls->key}};
  for (const auto part : std::views::split(text, '&')) {
    const std::string_view pair(part.begin(), part.end());
    const size_t equals = pair.find('=');
    const auto file = files.find(pair.substr(0, equals));
    if (equals == kNone || file == files.end()) {
      return Malformed("takes only ssl_ca_certs=, ssl_certfile= and ssl_keyfile= in its query");
    }
    *file->second = PercentDecode(pair.substr(equals + 1)).value_or("");
    if (file->second->empty() || file->second->find('\0') != kNone) {
      return Malformed(fmt::format("needs a percent-encoded path after {}=", file->first));
    }
  }
  return {};
}

// `text` is host[:port][/db][?query].
Status ParseLocation(std::string_view text, Url& url) {
  if (text.find('#') != kNone) return Malformed("takes no fragment");
  if (const size_t query = text.find('?'); query != kNone) {
    if (Status parsed = ParseQuery(text.substr(query + 1), url); !parsed) return parsed;
    text = text.substr(0, query);
  }
  const size_t slash = text.find('/');
  if (slash != kNone && slash + 1 < text.size()) {
    const std::optional<int> database = ParseNumber(text.substr(slash + 1));
    if (!database) return Malformed("has a database that is not a number");
    url.database = *database;
  }
  return ParseEndpoint(text.substr(0, slash), url);
}

}  // namespace

Result<Url> ParseUrl(std::string_view text) {
  text = Trim(text);
  Url url;
  const size_t scheme_end = text.find("://");
  Status status = ParseScheme(scheme_end == kNone ? "" : text.substr(0, scheme_end), url);
  if (!status) return Fail(status.error());
  text.remove_prefix(scheme_end + 3);
  // The last @, so that a password works even if its @ or / was not escaped.
  if (const size_t at = text.rfind('@'); at != kNone) {
    status = ParseLogin(text.substr(0, at), url);
    text.remove_prefix(at + 1);
  }
  if (status) status = ParseLocation(text, url);
  if (!status) return Fail(status.error());
  return url;
}

std::optional<Endpoint> MakeEndpoint(std::string_view host, int64_t port) {
  const auto allowed = [](unsigned char c) {
    return std::isalnum(c) != 0 || std::string_view(".-_:%").find(c) != kNone;
  };
  if (host.empty() || host.size() > 255 || !std::ranges::all_of(host, allowed)) return std::nullopt;
  if (port < 1 || port > UINT16_MAX) return std::nullopt;
  return Endpoint{std::string(host), static_cast<uint16_t>(port)};
}

std::optional<int> ParseNumber(std::string_view text) {
  int number = 0;
  const auto [stop, error] = std::from_chars(text.begin(), text.end(), number);
  const bool whole = error == std::errc() && stop == text.end() && !text.starts_with('-');
  return whole ? std::optional(number) : std::nullopt;
}

std::string Printable(std::string_view text) {
  std::string line(text.substr(0, 200));
  std::ranges::replace_if(line, [](unsigned char c) { return c < ' ' || c > '~'; }, '?');
  return line;
}

std::string Describe(const Endpoint& endpoint) {
  if (endpoint.host.find(':') == kNone) return fmt::format("{}:{}", endpoint.host, endpoint.port);
  return fmt::format("[{}]:{}", endpoint.host, endpoint.port);
}

std::string Describe(const Url& url) {
  return fmt::format("{}://{}{}{}", url.scheme, url.user.empty() ? "" : Printable(url.user) + "@",
                     Describe(url.endpoint),
                     url.database == 0 ? "" : fmt::format("/{}", url.database));
}

}  // namespace kvkeep::remote
