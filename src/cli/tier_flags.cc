#include "cli/tier_flags.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <utility>

#include "lib/base/strings.h"
#include "lib/base/units.h"
#include "lib/store/remote/remote_store.h"

namespace kvkeep {
namespace {

constexpr size_t kNumericsIdDigits = 12;

Status CheckCombination(const TierFlags& flags) {
  const bool disk = !flags.disk_directory.empty();
  const bool remote = !flags.remote_url.empty();
  if (disk != flags.disk_bytes.has_value()) {
    return UsageError("--disk-cache and --disk-cache-size go together");
  }
  if (flags.disk_write_bytes_per_second && (!disk || flags.disk_write_bytes_per_second == 0)) {
    return UsageError("--disk-cache-write-rate needs --disk-cache, and a rate above zero");
  }
  if (remote && !flags.store_socket.empty()) {
    return UsageError(
        "--store-socket takes the place of --remote-cache and KVKEEP_REMOTE_CACHE; give Valkey to "
        "`kvkeep store` instead");
  }
  if (remote && flags.key_file.empty()) {
    return UsageError(
        "--remote-cache needs --cache-key-file, with the same key on every server; "
        "`openssl rand -hex 32` prints one");
  }
  return remote ? CheckRemoteUrl(flags.remote_url) : Status();
}

std::vector<Argument> CommonTierArguments(TierFlags& flags, std::string ram_help,
                                          std::string timeout_help) {
  return {
      {"--ram-cache", ByteSizeValue{&flags.ram_bytes}, std::move(ram_help)},
      {"--disk-cache", &flags.disk_directory, "A folder for a cache that outlives the server"},
      {"--disk-cache-size", ByteSizeValue{&flags.disk_bytes},
       "A hard limit on everything in that folder"},
      {"--disk-cache-write-rate", ByteSizeValue{&flags.disk_write_bytes_per_second},
       "The most bytes written to it in a second (default: no limit)"},
      {"--remote-cache", &flags.remote_url,
       "Valkey or Redis, as redis://[[user]:password@]host[:port][/db], or rediss:// for TLS, "
       "which takes ?ssl_ca_certs=FILE&ssl_certfile=FILE&ssl_keyfile=FILE",
       "KVKEEP_REMOTE_CACHE"},
      {"--cache-key-file", &flags.key_file,
       "The key that encrypts disk and remote blocks (default: one made in kvkeep's state folder)"},
      {"--cache-timeout", DurationValue{&flags.timeout}, std::move(timeout_help)},
      {"--cache-ttl", DurationValue{&flags.ttl},
       "No block outlasts its last use by more than this, such as 30m or 7d (default: no limit)"},
  };
}

}  // namespace

std::vector<Argument> TierArguments(TierFlags& flags) {
  return Concatenate(
      {CommonTierArguments(flags, "Memory for what the KV cache evicts",
                           "The most that a slow disk, store or remote cache may add to a request"),
       {{"--store-socket", &flags.store_socket,
         "The socket of a `kvkeep store` with the same cache key, to use as the last tier"},
        {"--numerics-id", &flags.numerics_id,
         "Adopt another build's or CPU's fingerprint: its blocks hit, and hits may change "
         "answers"}}});
}

std::vector<Argument> StoreTierArguments(TierFlags& flags) {
  return CommonTierArguments(flags, "Memory for a cache that all the host's engines share",
                             "The longest that a look-up waits for a slow remote cache");
}

Result<TierOptions> ReadTierFlags(const TierFlags& flags) {
  if (Status valid = CheckCombination(flags); !valid) return Fail(valid.error());
  TierOptions tiers = {.ram_bytes = flags.ram_bytes.value_or(0),
                       .disk_directory = flags.disk_directory,
                       .disk_bytes = flags.disk_bytes.value_or(0),
                       .disk_write_bytes_per_second = flags.disk_write_bytes_per_second.value_or(0),
                       .remote_url = flags.remote_url,
                       .key_file = flags.key_file,
                       .timeout = flags.timeout};
  tiers.store_socket = flags.store_socket;
  return tiers;
}

Status ApplyTierFlags(const TierFlags& flags, EngineOptions& options) {
  Result<TierOptions> tiers = ReadTierFlags(flags);
  if (!tiers) return Fail(tiers.error());
  if (!options.enable_prefix_caching &&
      (tiers->ram_bytes > 0 || !tiers->disk_directory.empty() || !tiers->remote_url.empty() ||
       !tiers->store_socket.empty())) {
    return UsageError(
        "--no-enable-prefix-caching leaves a store, or a RAM, disk or remote cache, nothing to "
        "keep");
  }
  options.numerics_id = ToLower(flags.numerics_id);
  if (!flags.numerics_id.empty() &&
      (flags.numerics_id.size() != kNumericsIdDigits ||
       options.numerics_id.find_first_not_of("0123456789abcdef") != std::string::npos)) {
    return UsageError(
        "--numerics-id must be a fingerprint as start-up prints it: 12 hexadecimal digits");
  }
  options.cache_ttl = flags.ttl;
  options.tiers = std::move(*tiers);
  options.on_notice = [](std::string_view notice) { spdlog::warn("{}", notice); };
  return {};
}

void RecheckRemoteCertificates(const TierFlags& flags) {
  if (flags.remote_url.empty()) return;
  if (const Status checked = CheckRemoteUrl(flags.remote_url); !checked) {
    spdlog::error("Keeping the remote cache's old certificates: {}", checked.error().message);
  }
}

std::string DescribeRoom(const Layout& layout, int64_t bytes, std::string_view qualifier) {
  return layout.groups().empty()
             ? fmt::format("{} {}states", bytes / layout.StateBytes(), qualifier)
             : fmt::format("{} {}tokens", layout.TokensThatFit(bytes), qualifier);
}

void LogTiers(const TierOptions& tiers, const Layout* layout) {
  if (tiers.ram_bytes > 0) {
    spdlog::info(
        "RAM cache: {}{}", FormatByteSize(tiers.ram_bytes),
        layout != nullptr ? ", for " + DescribeRoom(*layout, tiers.ram_bytes, "more ") : "");
  }
  if (!tiers.disk_directory.empty()) {
    spdlog::info("Disk cache: {} in {}{}", FormatByteSize(tiers.disk_bytes),
                 tiers.disk_directory.string(),
                 layout != nullptr ? ", for up to " + DescribeRoom(*layout, tiers.disk_bytes) : "");
  }
  if (!tiers.remote_url.empty()) {
    spdlog::info("Remote cache: {}", DescribeRemoteUrl(tiers.remote_url).value());
  }
  if (!tiers.store_socket.empty()) spdlog::info("Store: {}", tiers.store_socket.string());
}

void LogTiers(const EngineOptions& options, const ModelInfo& info) {
  LogTiers(options.tiers, &info.layout);
  if (!options.numerics_id.empty() && options.numerics_id != info.numerics_id) {
    spdlog::warn("Adopting the fingerprint {}: a hit may now change an answer's last bits",
                 options.numerics_id);
  }
}

}  // namespace kvkeep
