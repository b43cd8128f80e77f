// The port of `serve`, `gate` or `store` from the process's start to its end: it answers 503 until
// there is a service, and obeys signals. Use it from the main thread.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <thread>

#include "cli/listen_flags.h"
#include "cli/signals.h"
#include "kvkeep/result.h"
#include "server/http/http_server.h"
#include "server/http/tenants.h"

namespace kvkeep {

class Listener {
 public:
  // Reads the tenants and takes the port. Fails if that lets others in with no key, unasked.
  // `max_requests` may be running or queued.
  static Result<std::unique_ptr<Listener>> Start(const ListenFlags& flags, int32_t max_requests);
  ~Listener();

  const Tenants& tenants() const { return tenants_; }

  // Logs `description` with the URL, and returns once a signal has drained the server. Before this
  // call a signal ends the process. So does a second one, even while the caller flushes its tiers.
  void Serve(HttpService service, const std::string& description);

 private:
  enum class Phase { kStarting, kServing, kStopping };

  Listener(const ListenFlags& flags, Tenants tenants, std::unique_ptr<HttpServer> server);
  void OnSignal(int signal);

  const Tenants tenants_;
  const std::unique_ptr<HttpServer> server_;
  const std::chrono::seconds shutdown_delay_;
  std::atomic<Phase> phase_ = Phase::kStarting;
  const SignalThread signals_;
  std::jthread io_thread_;
};

}  // namespace kvkeep
