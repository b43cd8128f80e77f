#include "cli/listener.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <system_error>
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

// Null for plain HTTP.
Result<std::shared_ptr<TlsContext>> LoadServerTls(const TlsFiles& files) {
  if (files == TlsFiles()) return nullptr;
  if (files.certificate.empty()) {
    return UsageError("--ssl-keyfile and --ssl-ca-certs need --ssl-certfile");
  }
  return TlsContext::Load(TlsContext::Role::kServer, files);
}

// With its links followed. Empty if there is no such file.
std::filesystem::path TargetOf(const std::filesystem::path& file) {
  std::error_code ignored;
  return std::filesystem::canonical(file, ignored);
}

}  // namespace

Result<std::unique_ptr<Listener>> Listener::Start(const ListenFlags& flags, int32_t max_requests) {
  std::filesystem::path tenants_target = TargetOf(flags.tenants_file);
  Result<Tenants> tenants = Tenants::Load(flags.api_key, flags.tenants_file);
  if (!tenants) return Fail(tenants.error());
  const Result<std::shared_ptr<TlsContext>> tls = LoadServerTls(flags.tls);
  if (!tls) return Fail(tls.error());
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
                                                      .needs_key = tenants->needs_key(),
                                                      .has_tls = *tls != nullptr});
  if (!policy) return Fail(policy.error());
  (*server)->set_origin_policy(std::move(*policy));
  if (*tls) (*server)->set_tls(*tls);
  std::unique_ptr<Listener> listener(
      new Listener(flags, std::move(*tenants), std::move(tenants_target), std::move(*server)));
  listener->KeepRenewed(*tls);
  return listener;
}

Listener::Listener(const ListenFlags& flags, Tenants tenants, std::filesystem::path tenants_target,
                   std::unique_ptr<HttpServer> server)
    : tenants_(std::move(tenants)),
      tenants_file_(flags.tenants_file),
      tenants_target_(std::move(tenants_target)),
      server_(std::move(server)),
      shutdown_delay_(ShutdownDelay(flags, server_->is_loopback())),
      signals_([this](int signal) { OnSignal(signal); }),
      io_thread_([this] { server_->Run(); }) {}

Listener::~Listener() { server_->Abort(); }

void Listener::KeepRenewed(std::shared_ptr<TlsContext> tls) {
  const std::scoped_lock lock(mutex_);
  if (tls) renewed_.push_back({std::move(tls)});
}

void Listener::Serve(HttpService service, const std::string& description,
                     std::function<void()> on_reload) {
  std::unique_lock lock(mutex_);
  on_reload_ = std::move(on_reload);
  if (has_reloaded_) on_reload_();
  service.has_several_tenants = tenants_.all().size() > 1;
  phase_ = Phase::kServing;
  server_->Serve(std::move(service));
  lock.unlock();
  spdlog::info("Serving {} at {}", description, server_->url());
  io_thread_.join();
  lock.lock();
  on_reload_ = nullptr;
}

void Listener::Reload() {
  RenewCertificates(/*was_asked=*/true);
  const std::scoped_lock lock(mutex_);
  tenants_target_ = TargetOf(tenants_file_);
  const Status reloaded = tenants_.Reload();
  has_reloaded_ = true;
  if (on_reload_) on_reload_();
  if (!reloaded) return spdlog::error("Keeping the old tenants: {}", reloaded.error().message);
  const size_t count = tenants_.all().size();
  server_->RecheckCallers(count > 1);
  spdlog::info("Reloaded{}", tenants_file_.empty() ? "" : fmt::format("; tenants: {}", count));
}

// Kubernetes updates a Secret's files by turning a link, and sends no signal. A tenants file that
// is edited in place may be half done, so that waits for one.
void Listener::OnTick() {
  const std::filesystem::path target = TargetOf(tenants_file_);
  if (!target.empty() && target != tenants_target_) return Reload();
  RenewCertificates(/*was_asked=*/false);
}

void Listener::RenewCertificates(bool was_asked) {
  const std::scoped_lock lock(mutex_);
  for (auto& [tls, last_fault] : renewed_) {
    const Result<bool> changed = tls->Reload();
    const char* whose = tls->role() == TlsContext::Role::kServer ? "port's" : "upstream's";
    if (changed.value_or(false)) spdlog::info("Renewed the {} certificates", whose);
    const std::string fault = changed ? "" : changed.error().message;
    if (!changed && (was_asked || fault != last_fault)) {
      spdlog::error("Keeping the {} old certificates: {}", whose, fault);
    }
    last_fault = fault;
  }
}

void Listener::OnSignal(int signal) {
  if (signal == SignalThread::kTick) return OnTick();
  if (signal == SIGHUP) return Reload();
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
