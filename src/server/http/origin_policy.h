// Which web pages may call the server, and by which names. A browser lets any page send a request
// to any address, so where no key stands in the way these are all that does: `Origin` gives away a
// page of another site, and `Host` one that has pointed its own name here (DNS rebinding).
// Immutable.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "kvkeep/result.h"
#include "server/http/http.h"

namespace kvkeep {

struct OriginOptions {
  // As they were typed: an entry may be a list with commas, and `*` is all.
  std::vector<std::string> allowed_origins;
  std::vector<std::string> allowed_hosts;
  std::string listen_host;
  bool is_loopback = true;
  bool needs_key = false;
  bool has_tls = false;
};

class OriginPolicy {
 public:
  OriginPolicy() = default;  // For a server on loopback with no key.
  static Result<OriginPolicy> Create(const OriginOptions& options);

  // Why the request gets 403, if it does.
  std::optional<std::string> Refusal(const HttpRequest& request) const;

  // What every answer to the request carries, so that an allowed page can read it.
  HttpHeaders CorsHeaders(const HttpRequest& request) const;

 private:
  bool AllowsHost(std::string_view header) const;
  bool ListsOrigin(std::string_view header) const;

  std::set<std::string> origins_;
  std::set<std::string> hosts_;
  bool is_loopback_ = true;
  bool needs_key_ = false;
  bool has_tls_ = false;
};

// A browser's question whether a page may send a request. It never has a key.
bool IsPreflight(const HttpRequest& request);
HttpResponse PreflightResponse(const HttpRequest& request);

}  // namespace kvkeep
