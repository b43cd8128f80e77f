// How much each tenant holds of something that has a limit, such as connections. Where there are
// several tenants, one may hold three quarters of what the others leave, so that a newcomer finds
// room and nothing has to be taken back. Thread-safe.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <string>

namespace kvkeep {

class TenantShares {
 public:
  TenantShares(int64_t limit, bool has_several_tenants)
      : limit_(limit), quarters_(has_several_tenants ? 3 : 4) {}

  // Counts `amount` either way, and returns whether the tenant is still within its share.
  bool Take(const std::string& tenant, int64_t amount) {
    const std::scoped_lock lock(mutex_);
    const int64_t held = held_[tenant] += amount;
    total_ += amount;
    return 4 * held <= quarters_ * (limit_ - (total_ - held));
  }

  void Release(const std::string& tenant, int64_t amount) { Take(tenant, -amount); }

 private:
  const int64_t limit_;
  const int64_t quarters_;
  std::mutex mutex_;
  std::map<std::string, int64_t> held_;
  int64_t total_ = 0;
};

}  // namespace kvkeep
