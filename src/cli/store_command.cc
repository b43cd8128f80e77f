// kvkeep store
#include <fmt/format.h>
#include <grp.h>
#include <spdlog/spdlog.h>

#include <charconv>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "cli/command.h"
#include "cli/listener.h"
#include "cli/resources.h"
#include "cli/tier_flags.h"
#include "lib/base/units.h"
#include "lib/host/socket_server.h"
#include "tools/store/store_service.h"

namespace kvkeep {
namespace {

// Not 8000, which the engines beside it want.
constexpr int32_t kUsualStorePort = 8640;
constexpr int32_t kPortNotGiven = -1;

struct StoreFlags {
  std::string socket;
  std::string group;
  TierFlags tiers;
  ListenFlags listen{.port = kPortNotGiven};
};

// A container often has a group's number and no name for it.
Result<std::optional<gid_t>> FindGroup(const std::string& name) {
  if (name.empty()) return std::nullopt;
  if (const group* entry = getgrnam(name.c_str())) return entry->gr_gid;
  gid_t number = 0;
  const auto [rest, error] = std::from_chars(name.data(), name.data() + name.size(), number);
  if (error == std::errc() && *rest == '\0' && number != static_cast<gid_t>(-1)) return number;
  return UsageError(fmt::format("--socket-group {:?} is no group's name or number", name));
}

Result<StoreOptions> ReadStoreFlags(const StoreFlags& flags) {
  if (flags.socket.empty()) {
    return UsageError("--socket is required, such as --socket /run/kvkeep/store.sock");
  }
  Result<TierOptions> tiers = ReadTierFlags(flags.tiers);
  if (!tiers) return Fail(tiers.error());
  if (tiers->ram_bytes == 0 && tiers->disk_directory.empty() && tiers->remote_url.empty()) {
    return UsageError("a store needs a tier: --ram-cache, --disk-cache or --remote-cache");
  }
  if (const int64_t usable = UsableMemoryBytes();
      tiers->ram_bytes > 0 && tiers->ram_bytes > usable - kTransitBytes) {
    return UsageError(fmt::format(
        "--ram-cache is {}, and a store takes {} more, but this process may use only {}",
        FormatByteSize(tiers->ram_bytes), FormatByteSize(kTransitBytes), FormatByteSize(usable)));
  }
  return StoreOptions{.tiers = std::move(*tiers),
                      .cache_ttl = flags.tiers.ttl,
                      .on_notice = [](std::string_view notice) { spdlog::warn("{}", notice); }};
}

// The engines need only the socket, so a port that nobody asked for must not stop the start.
Result<std::unique_ptr<Listener>> ClaimPort(ListenFlags flags) {
  const auto claim = [&](int32_t port) {
    flags.port = port;
    return Listener::Start(flags, /*max_requests=*/0);
  };
  if (flags.port != kPortNotGiven) return claim(flags.port);
  auto usual = claim(kUsualStorePort);
  if (usual) return usual;
  auto any = claim(0);
  if (any) spdlog::warn("Taking a free port, since we {}", usual.error().message);
  return any;
}

// Returns after a signal, with the socket closed.
Status ServeTiers(HostTiers& tiers, SocketServerOptions options, Listener& listener,
                  std::function<void()> on_reload) {
  StoreMetrics metrics;
  const std::filesystem::path path = options.path;
  options.on_call = [&metrics](const ServedCall& call) { metrics.Observe(call); };
  const auto socket = SocketServer::Start(tiers, std::move(options));
  if (!socket) return Fail(socket.error());
  const StoreParts parts{tiers, **socket, path, metrics, listener.tenants()};
  listener.Serve(MakeStoreService(parts),
                 fmt::format("a store on {}, with its page and metrics", path.string()),
                 std::move(on_reload));
  return {};
}

Status RunStore(const StoreFlags& flags) {
  Result<StoreOptions> options = ReadStoreFlags(flags);
  if (!options) return Fail(options.error());
  const Result<std::optional<gid_t>> group = FindGroup(flags.group);
  if (!group) return Fail(group.error());
  const auto listener = ClaimPort(flags.listen);
  if (!listener) return Fail(listener.error());
  auto quotas = options->cache_quota_bytes;
  const auto read_quotas = [&] {
    // An engine may go on writing for a tenant that has left the file, which then has no quota.
    for (auto& [name, bytes] : quotas) bytes = 0;
    for (const Tenant& each : (*listener)->tenants().all()) {
      quotas[each.name] = each.cache_quota_bytes;
    }
  };
  read_quotas();
  options->cache_quota_bytes = quotas;
  // Destroying them writes out what is queued.
  const auto tiers = HostTiers::Open(*options, KeyUse::kAlways);
  if (!tiers) return Fail(tiers.error());
  LogTiers(options->tiers);
  const auto on_reload = [&] {
    read_quotas();
    for (const auto& [name, bytes] : quotas) (*tiers)->SetQuota(name, bytes);
    RecheckRemoteCertificates(flags.tiers);
  };
  return ServeTiers(**tiers, {.path = flags.socket, .group = *group}, **listener, on_reload)
      .and_then([&] { return (*tiers)->FinishErasures(); });
}

std::vector<Argument> SocketArguments(StoreFlags& flags) {
  return {
      {"--socket", &flags.socket, "The Unix socket that engines connect to (required)"},
      {"--socket-group", &flags.group,
       "A group, by name or number, whose members may connect (default: only this user may)"},
  };
}

}  // namespace

Command StoreCommand() {
  const auto flags = std::make_shared<StoreFlags>();
  const std::string port_help = fmt::format(
      "For metrics, the live page and erasure (default: {}, or a free one if that is taken)",
      kUsualStorePort);
  return {.name = "store",
          .help = "Keep the KV of a host's engines in RAM, on disk and in Valkey",
          .arguments = Concatenate({SocketArguments(*flags), StoreTierArguments(flags->tiers),
                                    ListenArguments(flags->listen, port_help)}),
          .run = [flags] { return RunStore(*flags); }};
}

}  // namespace kvkeep
