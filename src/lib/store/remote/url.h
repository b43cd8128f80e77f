// Where a Valkey or Redis server is, and how to log in. Plain values.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "kvkeep/result.h"
#include "lib/tls/tls_context.h"

namespace kvkeep::remote {

struct Endpoint {
  std::string host;  // A name or an address, without brackets.
  uint16_t port = 6379;

  auto operator<=>(const Endpoint&) const = default;
};

struct Url {
  std::string scheme;  // In lower case.
  std::string user;
  std::string password;
  Endpoint endpoint;
  int database = 0;
  std::optional<TlsFiles> tls;  // For rediss:// and valkeys://.
};

// Errors quote nothing of `text`: any part of a malformed URL may be the password.
Result<Url> ParseUrl(std::string_view text);

// Empty unless `host` could be a name or an address, and `port` is a port.
std::optional<Endpoint> MakeEndpoint(std::string_view host, int64_t port);

// Empty unless all of `text` is a number from 0 to INT_MAX.
std::optional<int> ParseNumber(std::string_view text);

// Makes text from outside fit for one line of a log.
std::string Printable(std::string_view text);

std::string Describe(const Endpoint& endpoint);
std::string Describe(const Url& url);  // Without the password.

}  // namespace kvkeep::remote
