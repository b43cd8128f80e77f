#include "cli/listen_flags.h"

#include <utility>

namespace kvkeep {

std::vector<Argument> ListenArguments(ListenFlags& flags, std::string port_help) {
  return {
      {"--host", &flags.host, "The name or address to listen on"},
      {"--port", IntegerValue{&flags.port, 0, 65535}, std::move(port_help)},
      {"--api-key", &flags.api_key, "The key that callers must send; it is also an admin key",
       "KVKEEP_API_KEY"},
      {"--tenants", &flags.tenants_file,
       "A JSON file of tenants, each with its own key and cache; SIGHUP reads it again"},
      {"--allow-unauthenticated", &flags.allow_unauthenticated,
       "Listen beyond loopback with no key, so that anyone who can connect is an admin"},
      {"--allowed-origins", &flags.allowed_origins,
       "Web pages that may call the server, such as https://app.example; * is all"},
      {"--allowed-hosts", &flags.allowed_hosts,
       "Further names by which a server with no key may be called; * is all"},
      {"--ssl-certfile", &flags.tls.certificate,
       "Serve HTTPS with this PEM file of a certificate and its intermediates"},
      {"--ssl-keyfile", &flags.tls.key, "Its private key (default: in the same file)"},
      {"--ssl-ca-certs", &flags.tls.ca,
       "Require of clients, but for /health, a certificate from one of the CAs in this PEM file"},
      {"--shutdown-delay", IntegerValue{&flags.shutdown_delay_seconds, 0, 3600},
       "Seconds after SIGTERM in which /health fails but requests are still taken (default: 5, or "
       "0 on loopback)"},
  };
}

}  // namespace kvkeep
