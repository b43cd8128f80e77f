#include "cli/listener.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <utility>

#include "cli/resources.h"

namespace kvkeep {
namespace {

HttpLimits LimitsFor(const Tenants& tenants, int32_t max_requests) {
  HttpLimits limits;
  // Or a backlog could take every connection, and the queue would never see who comes next.
  limits.max_connections += max_requests;
  if (!tenants.needs_key()) return limits;
  // Shares protect nobody if descriptors run out first. An eighth is left for files and upstreams.
  const int64_t files = sysconf(_SC_OPEN_MAX);
  limits.max_connections = std::min<int64_t>(limits.max_connections, files * 5 / 8);
  limits.max_keyless_connections = std::min<int64_t>(limits.max_keyless_connections, files / 4);
  return limits;
}

// A Kubernetes Service goes on sending connections for a moment after SIGTERM, and retries none.
std::chrono::seconds ShutdownDelay(const ListenFlags& flags, bool is_loopback) {
  const int32_t usual = is_loopback ? 0 : 5;
  return std::chrono::seconds(flags.shutdown_delay_seconds < 0 ? usual
                                                               : flags.shutdown_delay_seconds);
}

}  // namespace

Result<std::unique_ptr<Listener>> Listener::Start(const ListenFlags& flags, int32_t max_requests) {
  Result<Tenants> tenants = Tenants::Load(flags.api_key, flags.tenants_file);
  if (!tenants) return Fail(tenants.error());
  RaiseOpenFileLimit();
  auto server = HttpServer::Bind(flags.host, flags.port, LimitsFor(*tenants, max_requests));
  if (!server) return Fail(server.error());
  const bool is_loopback = (*server)->is_loopback();
  if (!tenants->needs_key() && !is_loopback && !flags.allow_unauthenticated) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("--host {} with no API key would let anyone who can reach it use "
                            "it and erase the cache. Set --api-key or --tenants, or else give "
                            "--allow-unauthenticated.",
                            flags.host));
  }
  Result<OriginPolicy> policy = OriginPolicy::Create({.allowed_origins = flags.allowed_origins,
                                                      .allowed_hosts = flags.allowed_hosts,
                                                      .listen_host = flags.host,
                                                      .is_loopback = is_loopback,
                                                      .needs_key = tenants->needs_key()});
  if (!policy) return Fail(policy.error());
  (*server)->set_origin_policy(std::move(*policy));
  return std::unique_ptr<Listener>(new Listener(flags, std::move(*tenants), std::move(*server)));
}

Listener::Listener(const ListenFlags& flags, Tenants tenants, std::unique_ptr<HttpServer> server)
    : tenants_(std::move(tenants)),
      server_(std::move(server)),
      shutdown_delay_(ShutdownDelay(flags, server_->is_loopback())),
      signals_([this](int signal) { OnSignal(signal); }),
      io_thread_([this] { server_->Run(); }) {}

Listener::~Listener() { server_->Abort(); }

void Listener::Serve(HttpService service, const std::string& description) {
  phase_ = Phase::kServing;
  server_->Serve(std::move(service));
  spdlog::info("Serving {} at {}", description, server_->url());
  io_thread_.join();
}

void Listener::OnSignal(int signal) {
  if (signal == SIGHUP) return;
  const Phase phase = phase_.exchange(Phase::kStopping);
  if (phase == Phase::kStarting) DieOf(signal);
  if (phase == Phase::kStopping) std::_Exit(128 + signal);
  // Whoever presses Ctrl-C is waiting.
  const std::chrono::seconds delay = signal == SIGTERM ? shutdown_delay_ : std::chrono::seconds(0);
  server_->Drain(delay);
  spdlog::info("Finishing accepted requests{}; signal again to stop at once",
               delay.count() > 0 ? fmt::format(", and taking more for {} s", delay.count()) : "");
}

}  // namespace kvkeep
