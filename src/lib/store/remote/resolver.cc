#include "lib/store/remote/resolver.h"

#include <fmt/format.h>
#include <netdb.h>

#include <cstring>
#include <string>
#include <thread>

namespace kvkeep::remote {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds kKeepAddressesFor{10};
constexpr std::chrono::seconds kKeepFailureFor{1};
constexpr size_t kMaxLookups = 1024;  // More than the nodes of any cluster.

}  // namespace

Result<std::vector<Address>> LookUp(const Endpoint& endpoint) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* list = nullptr;
  const int error =
      getaddrinfo(endpoint.host.c_str(), std::to_string(endpoint.port).c_str(), &hints, &list);
  if (error != 0) {
    return Fail(ErrorCode::kUnavailable,
                fmt::format("cannot resolve the host name: {}", gai_strerror(error)));
  }
  std::vector<Address> addresses;
  for (const addrinfo* entry = list; entry != nullptr; entry = entry->ai_next) {
    Address& address = addresses.emplace_back();
    address.size_bytes = entry->ai_addrlen;
    std::memcpy(&address.storage, entry->ai_addr, entry->ai_addrlen);
  }
  freeaddrinfo(list);
  return addresses;
}

Resolver::Lookup Resolver::Resolve(const Endpoint& endpoint) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(lookups_, [now = Clock::now()](const auto& entry) {
    return IsReady(entry.second) && entry.second.get().expires_at < now;
  });
  if (const auto found = lookups_.find(endpoint); found != lookups_.end()) return found->second;

  std::promise<Answer> promise;
  Lookup lookup = promise.get_future().share();
  if (lookups_.size() >= kMaxLookups) {
    promise.set_value({Fail(ErrorCode::kOverloaded, "too many host names to resolve")});
    return lookup;
  }
  // Detached, and with copies of all that it uses, since getaddrinfo cannot be cancelled.
  std::thread([look_up = look_up_, endpoint, promise = std::move(promise)]() mutable {
    Answer answer{look_up(endpoint)};
    answer.expires_at = Clock::now() + (answer.addresses ? kKeepAddressesFor : kKeepFailureFor);
    promise.set_value(std::move(answer));
  }).detach();
  return lookups_[endpoint] = lookup;
}

bool IsReady(const Resolver::Lookup& lookup) {
  return lookup.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

}  // namespace kvkeep::remote
