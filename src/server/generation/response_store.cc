#include "server/generation/response_store.h"

#include <utility>

namespace kvkeep {
namespace {

constexpr size_t kStoredOverheadBytes = 512;  // The ids, and the nodes of the list and the map.

int64_t BytesOf(const StoredResponse& response) {
  return static_cast<int64_t>(kStoredOverheadBytes + response.input.size() +
                              response.output.size() + response.envelope.size());
}

}  // namespace

ResponseStore::ResponseStore(int64_t bytes_per_tenant, std::chrono::milliseconds ttl,
                             std::function<uint64_t(std::string_view)> epoch_of)
    : bytes_per_tenant_(bytes_per_tenant), ttl_(ttl), epoch_of_(std::move(epoch_of)) {}

void ResponseStore::Add(const Origin& origin, StoredResponse response, Instant now) {
  if (BytesOf(response) > bytes_per_tenant_) return;
  for (std::string* text : {&response.input, &response.output, &response.envelope}) {
    text->shrink_to_fit();
  }
  const auto added = std::make_shared<const StoredResponse>(std::move(response));
  const std::scoped_lock lock(mutex_);
  Partition& own = PartitionOf(origin.tenant, now);
  // The epoch alone would not do: a request that was queued during an erasure reads the new one.
  if (origin.erasure_epoch != own.erasure_epoch || origin.received_at <= own.erased_at) return;
  own.by_id.emplace(added->id, own.by_use.insert(own.by_use.end(), {added, now}));
  own.bytes += BytesOf(*added);
  for (const StoredResponse* turn = added.get(); turn != nullptr;) {
    turn = own.Use(turn->previous_id, now);
  }
  while (own.bytes > bytes_per_tenant_) own.Remove(own.by_use.begin());
}

std::shared_ptr<const StoredResponse> ResponseStore::Find(const std::string& tenant,
                                                          std::string_view id, Instant now) {
  const std::scoped_lock lock(mutex_);
  Partition& own = PartitionOf(tenant, now);
  return own.Use(id, now) == nullptr ? nullptr : own.by_use.back().response;
}

bool ResponseStore::Delete(const std::string& tenant, std::string_view id, Instant now) {
  const std::scoped_lock lock(mutex_);
  Partition& own = PartitionOf(tenant, now);
  const auto found = own.by_id.find(id);
  if (found == own.by_id.end()) return false;
  own.Remove(found->second);
  return true;
}

void ResponseStore::Erase(const std::string& tenant, Instant now) {
  const std::scoped_lock lock(mutex_);
  partitions_[tenant] = {.erased_at = now};
}

void ResponseStore::Sweep(Instant now) {
  const std::scoped_lock lock(mutex_);
  for (const auto& [tenant, own] : partitions_) PartitionOf(tenant, now);
}

void ResponseStore::Repartition(const std::set<std::string>& tenants, int64_t bytes_per_tenant,
                                Instant now) {
  const std::scoped_lock lock(mutex_);
  bytes_per_tenant_ = bytes_per_tenant;
  for (auto& [tenant, own] : partitions_) {
    if (!tenants.contains(tenant)) own = {.erased_at = now};
    while (own.bytes > bytes_per_tenant) own.Remove(own.by_use.begin());
  }
}

int64_t ResponseStore::bytes() const {
  const std::scoped_lock lock(mutex_);
  int64_t total = 0;
  for (const auto& [tenant, own] : partitions_) total += own.bytes;
  return total;
}

ResponseStore::Partition& ResponseStore::PartitionOf(const std::string& tenant, Instant now) {
  Partition& own = partitions_[tenant];
  if (const uint64_t epoch = epoch_of_(tenant); epoch != own.erasure_epoch) {
    own = {.erasure_epoch = epoch, .erased_at = own.erased_at};
  }
  while (ttl_.count() > 0 && !own.by_use.empty() && now - own.by_use.front().used_at >= ttl_) {
    own.Remove(own.by_use.begin());
  }
  return own;
}

const StoredResponse* ResponseStore::Partition::Use(std::string_view id, Instant now) {
  const auto found = by_id.find(id);
  if (found == by_id.end()) return nullptr;
  found->second->used_at = now;
  by_use.splice(by_use.end(), by_use, found->second);
  return found->second->response.get();
}

void ResponseStore::Partition::Remove(std::list<Entry>::iterator entry) {
  bytes -= BytesOf(*entry->response);
  by_id.erase(entry->response->id);
  by_use.erase(entry);
}

}  // namespace kvkeep
