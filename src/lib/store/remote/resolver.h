// Looks host names up in the background, because getaddrinfo has no deadline. A lookup that
// outlasts one call serves the next, and may outlast the resolver. Thread-safe.
#pragma once

#include <sys/socket.h>

#include <chrono>
#include <functional>
#include <future>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "kvkeep/result.h"
#include "lib/store/remote/url.h"

namespace kvkeep::remote {

struct Address {
  sockaddr_storage storage{};
  socklen_t size_bytes = 0;
};

// Blocks.
Result<std::vector<Address>> LookUp(const Endpoint& endpoint);

class Resolver {
 public:
  struct Answer {
    Result<std::vector<Address>> addresses;
    std::chrono::steady_clock::time_point expires_at;
  };
  using Lookup = std::shared_future<Answer>;

  explicit Resolver(std::function<decltype(LookUp)> look_up = LookUp)
      : look_up_(std::move(look_up)) {}

  // Returns at once. Callers share a lookup while it runs, and for a few seconds after.
  Lookup Resolve(const Endpoint& endpoint);

 private:
  const std::function<decltype(LookUp)> look_up_;
  std::mutex mutex_;
  std::map<Endpoint, Lookup> lookups_;
};

bool IsReady(const Resolver::Lookup& lookup);

}  // namespace kvkeep::remote
