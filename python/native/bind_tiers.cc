#include "native/bind_tiers.h"

#include <nanobind/stl/filesystem.h>

#include <utility>

namespace kvkeep::python {

void Notices::Add(std::string_view notice) {
  constexpr size_t kMaxNotices = 256;
  const std::scoped_lock lock(mutex_);
  if (notices_.size() < kMaxNotices) notices_.emplace_back(notice);
}

nb::list Notices::Take() {
  std::unique_lock lock(mutex_);
  const std::vector<std::string> taken = std::exchange(notices_, {});
  lock.unlock();
  nb::list notices;
  for (const std::string& notice : taken) notices.append(Text(notice));
  return notices;
}

TierOptions TiersOf(nb::handle fields) {
  const auto tiers = nb::cast<nb::dict>(fields);
  const auto path = [&](const char* name) {
    const Argument argument(tiers, name);
    return argument.given() ? argument.As<std::filesystem::path>("a path") : "";
  };
  return {.ram_bytes = Argument(tiers, "ram_bytes").Bytes(),
          .disk_directory = path("disk_directory"),
          .disk_bytes = Argument(tiers, "disk_bytes").Bytes(),
          .disk_write_bytes_per_second = Argument(tiers, "disk_write_bytes_per_second").Bytes(),
          .remote_url = Argument(tiers, "remote_url").String(),
          .key_file = path("key_file"),
          .state_directory = path("state_directory"),
          .timeout = Argument(tiers, "timeout_seconds").Duration(),
          .store_socket = path("store_socket")};
}

std::map<std::string, int64_t> QuotasOf(nb::handle sizes) {
  std::map<std::string, int64_t> quotas;
  for (const auto& [tenant, size] : nb::cast<nb::dict>(sizes)) {
    quotas[Argument(tenant, "a tenant").String()] = Argument(size, "cache_quota_bytes").Bytes();
  }
  return quotas;
}

nb::dict TierStatsOf(const std::vector<TierStats>& tiers) {
  nb::dict records;
  for (const TierStats& tier : tiers) {
    nb::dict record;
    record["capacity_bytes"] = tier.capacity_bytes;
    record["stored_bytes"] = tier.stored_bytes;
    record["pending_blocks"] = tier.pending_blocks;
    record["hit_blocks"] = tier.hit_blocks;
    record["hit_bytes"] = tier.hit_bytes;
    record["missed_blocks"] = tier.missed_blocks;
    record["bypassed_blocks"] = tier.bypassed_blocks;
    record["loads"] = tier.loads;
    record["load_seconds"] = tier.load_seconds;
    record["written_bytes"] = tier.written_bytes;
    record["unwritten_blocks"] = tier.unwritten_blocks;
    record["evicted_blocks"] = tier.evicted_blocks;
    record["errors"] = tier.errors;
    record["pending_erasures"] = tier.pending_erasures;
    record["declined_blocks"] = tier.declined_blocks;
    records[tier.name.c_str()] = record;
  }
  return records;
}

}  // namespace kvkeep::python
