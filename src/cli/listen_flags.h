// The flags that say where a server listens and who may call it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "cli/command.h"
#include "lib/tls/tls_context.h"

namespace kvkeep {

struct ListenFlags {
  std::string host = "127.0.0.1";
  int32_t port = 8000;
  std::string api_key;
  std::string tenants_file;
  bool allow_unauthenticated = false;
  std::vector<std::string> allowed_origins;
  std::vector<std::string> allowed_hosts;
  TlsFiles tls;
  int32_t shutdown_delay_seconds = -1;  // Below 0 if it is not given.
};

std::vector<Argument> ListenArguments(ListenFlags& flags,
                                      std::string port_help = "The port; 0 picks a free one");

}  // namespace kvkeep
