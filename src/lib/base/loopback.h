// What a host's spelling alone says of it, with no look-up. Hosts are in lower case, with no port,
// and an IPv6 address has no brackets.
#pragma once

#include <arpa/inet.h>
#include <netinet/in.h>

#include <optional>
#include <string>

namespace kvkeep {

// An IPv4 address comes back mapped into IPv6. Nothing for a name.
inline std::optional<in6_addr> ParseIpAddress(const std::string& host) {
  in6_addr address{};
  const std::string text = host.find(':') == std::string::npos ? "::ffff:" + host : host;
  // Without dots, the mapped form would take a name such as `cafe` for a group of digits.
  if (host.find_first_of(".:") == std::string::npos ||
      inet_pton(AF_INET6, text.c_str(), &address) != 1) {
    return std::nullopt;
  }
  return address;
}

// A connection to the unspecified address, 0.0.0.0 or ::, stays on this machine too.
inline bool IsLoopbackHost(const std::string& host) {
  if (host == "localhost" || host == "localhost." || host == "0.0.0.0") return true;
  const std::optional<in6_addr> address = ParseIpAddress(host);
  if (!address) return false;
  if (IN6_IS_ADDR_V4MAPPED(&*address)) return address->s6_addr[12] == IN_LOOPBACKNET;
  return IN6_IS_ADDR_LOOPBACK(&*address) || IN6_IS_ADDR_UNSPECIFIED(&*address);
}

}  // namespace kvkeep
