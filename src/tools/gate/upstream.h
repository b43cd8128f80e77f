// The engine behind the gate: its addresses, and which headers and keys cross in each direction.
// Immutable.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/result.h"
#include "server/http/http.h"
#include "tools/client/http_client.h"

namespace kvkeep {

struct UpstreamOptions {
  std::string url;
  std::string api_key;
  std::string metrics_url;  // Empty to look in the usual places.
  std::shared_ptr<const TlsContext> tls;
};

class Upstream {
 public:
  // Callers' keys are passed on only if they are not the gate's own, and no key is set here.
  static Result<Upstream> Create(UpstreamOptions options, bool gate_has_keys);

  const std::string& url() const { return options_.url; }

  // A call on behalf of `request`, with those of its headers that pass. `target` is a path as the
  // gate would have it, and perhaps a query.
  HttpCall Forward(const HttpRequest& request, std::string_view target, std::string body) const;

  HttpCall HealthCheck() const { return CallTo(server_root_ + "/health"); }

  // Where its metrics may be.
  std::vector<HttpCall> MetricsPages() const;

 private:
  Upstream(UpstreamOptions options, bool gate_has_keys);

  HttpCall CallTo(std::string url) const;

  UpstreamOptions options_;  // Its URL is the root of the API, which usually ends in /v1.
  std::string server_root_;  // Without that ending.
  bool passes_caller_key_;
};

// Those of a reply's headers that its client gets.
HttpHeaders RelayedHeaders(const HttpHead& head);
bool IsEventStream(const HttpHead& head);

}  // namespace kvkeep
