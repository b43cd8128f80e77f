#include "cli/tier_flags.h"

#include <spdlog/spdlog.h>

#include "lib/base/strings.h"
#include "lib/base/units.h"
#include "lib/store/remote/remote_store.h"

namespace kvkeep {
namespace {

constexpr size_t kNumericsIdDigits = 12;

Status CheckCombination(const TierFlags& flags, bool prefix_caching) {
  const bool disk = !flags.disk_directory.empty();
  const bool remote = !flags.remote_url.empty();
  if (disk != flags.disk_bytes.has_value()) {
    return UsageError("--disk-cache and --disk-cache-size go together");
  }
  if (flags.disk_write_bytes_per_second && (!disk || flags.disk_write_bytes_per_second == 0)) {
    return UsageError("--disk-cache-write-rate needs --disk-cache, and a rate above zero");
  }
  if (remote && flags.key_file.empty()) {
    return UsageError(
        "--remote-cache needs --cache-key-file, with the same key on every server; "
        "`openssl rand -hex 32` prints one");
  }
  if (!prefix_caching && (disk || remote || flags.ram_bytes > 0)) {
    return UsageError(
        "--no-enable-prefix-caching leaves a RAM, disk or remote cache nothing to keep");
  }
  return {};
}

}  // namespace

std::vector<Argument> TierArguments(TierFlags& flags) {
  return {
      {"--ram-cache", ByteSizeValue{&flags.ram_bytes}, "Memory for what the KV cache evicts"},
      {"--disk-cache", &flags.disk_directory, "A folder for a cache that outlives the server"},
      {"--disk-cache-size", ByteSizeValue{&flags.disk_bytes},
       "A hard limit on everything in that folder"},
      {"--disk-cache-write-rate", ByteSizeValue{&flags.disk_write_bytes_per_second},
       "The most bytes written to it in a second (default: no limit)"},
      {"--remote-cache", &flags.remote_url,
       "Valkey or Redis, as redis://[[user]:password@]host[:port][/db]", "KVKEEP_REMOTE_CACHE"},
      {"--cache-key-file", &flags.key_file,
       "The key that encrypts disk and remote blocks (default: one made in kvkeep's state folder)"},
      {"--cache-timeout", DurationValue{&flags.timeout},
       "The most that a slow disk or remote cache may add to a request"},
      {"--cache-ttl", DurationValue{&flags.ttl},
       "No block outlasts its last use by more than this, such as 30m or 7d (default: no limit)"},
      {"--numerics-id", &flags.numerics_id,
       "Adopt another build's or CPU's fingerprint: its blocks hit, and hits may change answers"},
  };
}

Status ApplyTierFlags(const TierFlags& flags, EngineOptions& options) {
  if (Status valid = CheckCombination(flags, options.enable_prefix_caching); !valid) return valid;
  if (!flags.remote_url.empty()) {
    if (const auto url = DescribeRemoteUrl(flags.remote_url); !url) return Fail(url.error());
  }
  options.numerics_id = ToLower(flags.numerics_id);
  if (!flags.numerics_id.empty() &&
      (flags.numerics_id.size() != kNumericsIdDigits ||
       options.numerics_id.find_first_not_of("0123456789abcdef") != std::string::npos)) {
    return UsageError(
        "--numerics-id must be a fingerprint as start-up prints it: 12 hexadecimal digits");
  }
  options.cache_ttl = flags.ttl;
  options.tiers = {.ram_bytes = flags.ram_bytes.value_or(0),
                   .disk_directory = flags.disk_directory,
                   .disk_bytes = flags.disk_bytes.value_or(0),
                   .disk_write_bytes_per_second = flags.disk_write_bytes_per_second.value_or(0),
                   .remote_url = flags.remote_url,
                   .key_file = flags.key_file,
                   .timeout = flags.timeout};
  options.on_notice = [](std::string_view notice) { spdlog::warn("{}", notice); };
  return {};
}

void LogTiers(const EngineOptions& options, const ModelInfo& info) {
  const TierOptions& tiers = options.tiers;
  if (tiers.ram_bytes > 0) {
    spdlog::info("RAM cache: {}, for {} more tokens", FormatByteSize(tiers.ram_bytes),
                 info.layout.TokensThatFit(tiers.ram_bytes));
  }
  if (!tiers.disk_directory.empty()) {
    spdlog::info("Disk cache: {} in {}, for up to {} tokens", FormatByteSize(tiers.disk_bytes),
                 tiers.disk_directory.string(), info.layout.TokensThatFit(tiers.disk_bytes));
  }
  if (!tiers.remote_url.empty()) {
    spdlog::info("Remote cache: {}", DescribeRemoteUrl(tiers.remote_url).value());
  }
  if (!options.numerics_id.empty() && options.numerics_id != info.numerics_id) {
    spdlog::warn("Adopting the fingerprint {}: a hit may now change an answer's last bits",
                 options.numerics_id);
  }
}

}  // namespace kvkeep
