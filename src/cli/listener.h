// The port of `serve`, `gate` or `store` from the process's start to its end: it answers 503 until
// there is a service, and obeys signals. Use it from the main thread.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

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

  // From now on it is renewed as the port's own certificates are. Null is ignored.
  void KeepRenewed(std::shared_ptr<TlsContext> tls);

  // Logs `description` with the URL, and returns once a signal has drained the server. Before this
  // call a signal ends the process. So does a second one, even while the caller flushes its tiers.
  // `on_reload` runs on another thread after each reload, and at once if there has been one.
  void Serve(HttpService service, const std::string& description, std::function<void()> on_reload);

 private:
  enum class Phase { kStarting, kServing, kStopping };

  struct Renewed {
    std::shared_ptr<TlsContext> tls;
    std::string last_fault;  // So that a fault that lasts is logged once.
  };

  Listener(const ListenFlags& flags, Tenants tenants, std::filesystem::path tenants_target,
           std::unique_ptr<HttpServer> server);
  void OnSignal(int signal);
  void OnTick();
  void Reload();
  void RenewCertificates(bool was_asked);

  Tenants tenants_;
  const std::filesystem::path tenants_file_;
  std::filesystem::path tenants_target_;  // Where that led when it was last read.
  const std::unique_ptr<HttpServer> server_;
  const std::chrono::seconds shutdown_delay_;
  std::atomic<Phase> phase_ = Phase::kStarting;
  std::mutex mutex_;  // For the next three.
  std::vector<Renewed> renewed_;
  std::function<void()> on_reload_;
  bool has_reloaded_ = false;
  const SignalThread signals_;
  std::jthread io_thread_;
};

}  // namespace kvkeep
