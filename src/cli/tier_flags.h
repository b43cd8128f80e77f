// The flags of the tiers below the pool, and of how long any of them keeps a block.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cli/command.h"
#include "kvkeep/engine.h"
#include "kvkeep/result.h"

namespace kvkeep {

struct TierFlags {
  std::optional<int64_t> ram_bytes;
  std::string disk_directory;
  std::optional<int64_t> disk_bytes;
  std::optional<int64_t> disk_write_bytes_per_second;
  std::string remote_url;
  std::string store_socket;
  std::string key_file;
  std::chrono::milliseconds timeout = TierOptions().timeout;
  std::chrono::milliseconds ttl{0};
  std::string numerics_id;
};

// Those of `serve`, and those of `store`.
std::vector<Argument> TierArguments(TierFlags& flags);
std::vector<Argument> StoreTierArguments(TierFlags& flags);

// Checks all that can be checked without opening a tier.
Result<TierOptions> ReadTierFlags(const TierFlags& flags);

// The same for an engine, whose options it sets.
Status ApplyTierFlags(const TierFlags& flags, EngineOptions& options);

// The tier takes up renewed files by itself. This tells the operator if it will not.
void RecheckRemoteCertificates(const TierFlags& flags);

// What fits in `bytes`: "4096 tokens", or for a model with no attention layer "20 states".
std::string DescribeRoom(const Layout& layout, int64_t bytes, std::string_view qualifier = "");

// With a layout, it says how many tokens fit.
void LogTiers(const TierOptions& tiers, const Layout* layout = nullptr);
void LogTiers(const EngineOptions& options, const ModelInfo& info);

}  // namespace kvkeep
