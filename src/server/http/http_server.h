// An asynchronous HTTP/1.1 server: one I/O thread for all connections, and a WorkerPool for slow
// handlers. It must outlive every Responder that it hands out.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>

#include "kvkeep/result.h"
#include "lib/tls/tls_context.h"
#include "server/http/http.h"
#include "server/http/origin_policy.h"

namespace kvkeep {

struct HttpLimits {
  int32_t max_connections = 4096;  // That belong to a tenant. See TenantShares.
  // Besides: those whose last request had no key, or is yet to come. The oldest makes way.
  int32_t max_keyless_connections = 4096;
  int64_t max_header_bytes = 32 << 10;
  int64_t max_body_bytes = 16 << 20;
  int64_t max_total_body_bytes = 256 << 20;  // Of all requests that no handler has finished with.
  // A body this small is never refused for that total. With no key, none may be larger.
  int64_t small_body_bytes = 32 << 10;
  int64_t max_unsent_event_bytes = 4 << 20;           // For one stream.
  std::chrono::milliseconds idle_timeout{75'000};     // Between requests.
  std::chrono::milliseconds request_timeout{60'000};  // For a request, or a handshake, to arrive.
  std::chrono::milliseconds write_timeout{60'000};    // While the client accepts no bytes.
  std::chrono::milliseconds heartbeat{5'000};         // The longest silence in a stream.
  // Takes the place of `idle_timeout` in a drain. A client that has just connected, or had a reply,
  // may have its next request on the way, and could not tell whether that had been run.
  std::chrono::milliseconds drain_idle_timeout{1'000};
};

class HttpServer {
 public:
  // Listens on each address of `host`. Port 0 picks a free one. Clients are answered during Run,
  // with 503 until there is a service.
  static Result<std::unique_ptr<HttpServer>> Bind(const std::string& host, uint16_t port,
                                                  const HttpLimits& limits = {});
  ~HttpServer();

  uint16_t port() const;
  std::string url() const;
  bool is_loopback() const;  // Only this machine can connect.

  // These two come before Run. If `tls` has CAs, a client that shows no certificate of theirs is
  // answered only at /health and /ready.
  void set_origin_policy(OriginPolicy policy);
  void set_tls(std::shared_ptr<const TlsContext> tls);

  // Makes this the I/O thread. Returns once a drain is complete and no handler is running.
  void Run();

  // The rest are safe from any thread.

  void Serve(HttpService service);  // Once.

  // For when keys have changed: ends each unanswered request that its route's `check_head` now
  // refuses, as if its client had gone.
  void RecheckCallers(bool has_several_tenants);

  // From now on /health and /ready answer 503, and each reply ends its connection. Requests are
  // still taken for `delay`, in which a balancer can notice. Then it stops accepting, closes idle
  // connections and lets the others finish.
  void Drain(std::chrono::milliseconds delay = {});

  void Abort();  // Makes Run return, whatever is unanswered. For a server that got no service.

 private:
  class Listener;

  explicit HttpServer(std::unique_ptr<Listener> listener);

  std::unique_ptr<Listener> listener_;
};

}  // namespace kvkeep
