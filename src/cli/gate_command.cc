// kvkeep gate
#include <spdlog/spdlog.h>

#include <algorithm>
#include <memory>
#include <thread>

#include "cli/admission_flags.h"
#include "cli/command.h"
#include "cli/listener.h"
#include "kvkeep/store.h"
#include "lib/base/home.h"
#include "lib/store/cache_key.h"
#include "tools/gate/gate_service.h"

namespace kvkeep {
namespace {

struct GateFlags {
  UpstreamOptions upstream;
  TlsFiles upstream_tls;
  GateOptions gate;
  std::string key_file;
  std::string store_socket;
  AdmissionFlags admission;
  ListenFlags listen;
};

Result<Digest> ReadSaltKey(const std::string& key_file) {
  if (!key_file.empty()) return ReadCacheKey(key_file);
  return OpenStateDirectory([](std::string_view notice) { spdlog::warn("{}", notice); })
      .map(DefaultCacheKeyFile)
      .and_then(ReadOrMakeCacheKey);
}

void WarnOfIdleQuotas(const GateParts& parts) {
  const auto has_quota = [](const Tenant& each) { return each.cache_quota_bytes > 0; };
  if (parts.store == nullptr && std::ranges::any_of(parts.tenants.all(), has_quota)) {
    spdlog::warn("No tenant's cache_quota holds in a gate without --store-socket");
  }
}

// Null with no socket.
Result<std::unique_ptr<StoreLink>> LinkToStore(const std::string& socket, const Tenants& tenants) {
  if (socket.empty()) return nullptr;
  StoreOptions options;
  options.tiers.store_socket = socket;
  return Store::Open(options).map([&](std::unique_ptr<Store> store) {
    return std::make_unique<StoreLink>(std::move(store), tenants);
  });
}

Status RunGate(const GateFlags& flags) {
  if (flags.upstream.url.empty()) {
    return Fail(ErrorCode::kInvalidArgument,
                "--upstream is required, such as --upstream http://localhost:8001");
  }
  GateOptions options = flags.gate;
  options.admission = flags.admission.options();
  const auto listener =
      Listener::Start(flags.listen, options.max_num_seqs + options.admission.max_waiting_requests);
  if (!listener) return Fail(listener.error());
  const Tenants& tenants = (*listener)->tenants();
  const Result<std::shared_ptr<TlsContext>> tls = LoadClientTls(flags.upstream_tls);
  if (!tls) return Fail(tls.error());
  (*listener)->KeepRenewed(*tls);
  UpstreamOptions upstream_options = flags.upstream;
  upstream_options.tls = *tls;
  const Result<Upstream> upstream =
      Upstream::Create(std::move(upstream_options), tenants.needs_key());
  if (!upstream) return Fail(upstream.error());
  const Result<Digest> salt_key = ReadSaltKey(flags.key_file);
  if (!salt_key) return Fail(salt_key.error());

  const Result<std::unique_ptr<StoreLink>> store = LinkToStore(flags.store_socket, tenants);
  if (!store) return Fail(store.error());

  Gate gate(options, *upstream);
  const GateParts parts{gate, *upstream, tenants, *salt_key, store->get()};
  WarnOfIdleQuotas(parts);
  const std::jthread gate_thread([&](const std::stop_token& stop) { gate.Run(stop); });
  (*listener)->Serve(MakeGateService(parts), "a gate to " + upstream->url(),
                     [&] { WarnOfIdleQuotas(parts); });
  return {};
}

std::vector<Argument> UpstreamArguments(GateFlags& flags) {
  return {
      {"--upstream", &flags.upstream.url, "The engine's URL, with or without /v1 (required)"},
      {"--upstream-api-key", &flags.upstream.api_key, "The key that the engine asks for",
       "KVKEEP_UPSTREAM_API_KEY"},
      {"--ca-file", &flags.upstream_tls.ca, "Certificates to trust instead of the default ones"},
      {"--cert-file", &flags.upstream_tls.certificate, "A client certificate to show the engine"},
      {"--key-file", &flags.upstream_tls.key, "Its private key (default: in the same file)"},
      {"--metrics-url", &flags.upstream.metrics_url,
       "The engine's Prometheus page (default: its /metrics or /v1/metrics)"},
      {"--metrics-interval", DurationValue{&flags.gate.metrics_interval},
       "The pause between two readings of that page"},
      {"--max-num-seqs", IntegerValue{&flags.gate.max_num_seqs, 1, 65536},
       "The most sequences in the engine at once; background ones get three quarters"},
      {"--cache-key-file", &flags.key_file,
       "The key that tenants' salts come from (default: one made in kvkeep's state folder)"},
      {"--store-socket", &flags.store_socket,
       "The `kvkeep store` that the engine uses, to keep tenants' quotas and erase their chunks"},
  };
}

}  // namespace

Command GateCommand() {
  const auto flags = std::make_shared<GateFlags>();
  return {.name = "gate",
          .help = "Put admission control and tenants in front of vLLM or NIM",
          .arguments = Concatenate({UpstreamArguments(*flags), flags->admission.Arguments(),
                                    ListenArguments(flags->listen)}),
          .run = [flags] { return RunGate(*flags); }};
}

}  // namespace kvkeep
