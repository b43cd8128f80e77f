// Who may call a server, whose cache a call uses, and how callers share the server.
#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/result.h"
#include "lib/base/digest.h"
#include "lib/json/field.h"
#include "server/http/http.h"

namespace kvkeep {

struct Tenant {
  std::string name;               // Names its cache, so a new API key keeps that.
  int64_t cache_quota_bytes = 0;  // 0 is no quota.
  bool admin = false;
  int32_t min_priority = 0;  // The best that it gets, whatever a request asks for.
  bool kv_events = false;    // Whether its prompts' tokens may be published.
};

// Thread-safe.
class Tenants {
 public:
  // `api_key` is the key of an admin called "default". With neither it nor a file, every caller is
  // that admin.
  static Result<Tenants> Load(const std::string& api_key, const std::filesystem::path& file);

  // Reads the file again. A failure changes nothing, and a success never changes needs_key().
  Status Reload();

  bool needs_key() const { return !api_key_.empty() || !file_.empty(); }
  std::vector<Tenant> all() const { return table()->tenants; }

  // Null if the request has no valid key.
  std::shared_ptr<const Tenant> Authenticate(const HttpRequest& request) const;

 private:
  // What the file said at one time.
  struct Table {
    Status Add(Tenant tenant, std::string_view api_key);
    Status AddFromJson(std::string_view text);

    std::vector<Tenant> tenants;
    // By digest, so that the time that a look-up takes says nothing about any key.
    std::map<Digest, size_t> by_key;
  };

  Status Read();
  std::shared_ptr<const Table> table() const;

  std::string api_key_;
  std::filesystem::path file_;
  std::unique_ptr<std::mutex> mutex_ = std::make_unique<std::mutex>();  // For the next.
  std::shared_ptr<const Table> table_;
};

// An authenticated request. It borrows its parts for as long as its handler runs.
struct Call {
  const Tenant& tenant;
  const HttpRequest& request;
  const Responder& responder;
};

enum class Access { kTenant, kAdmin };

// The key is checked before the body is read.
// A handler that succeeds has answered, or has arranged to; one that fails has sent nothing.
// `reword_error` turns a refusal into the route's own.
Route GuardedRoute(std::string method, std::string path, Route::Thread thread,
                   const Tenants& tenants, Access access,
                   std::function<Status(const Call&)> handler,
                   std::function<HttpResponse(HttpResponse)> reword_error = std::identity());

// Shares the server between `tenants`, which it borrows.
HttpService ServiceFor(const Tenants& tenants, std::vector<Route> routes);

HttpResponse AdminOnlyResponse();

// The fields by which a call chooses a class and a cache within its tenant's. The server and the
// gate read them alike. Errors are left in the body's status.
int32_t ReadPriority(const Field& body);
std::string ReadCacheSalt(const Field& body);  // Empty if there is none.

// How much each tenant holds of something that has a limit, such as connections. Where there are
// several tenants, one may hold three quarters of what the others leave, so that a newcomer finds
// room and nothing has to be taken back. Thread-safe.
class TenantShares {
 public:
  TenantShares(int64_t limit, bool has_several_tenants)
      : limit_(limit), has_several_tenants_(has_several_tenants) {}

  void set_has_several_tenants(bool has) { has_several_tenants_ = has; }

  // Counts `amount` either way, and returns whether the tenant is still within its share.
  bool Take(const std::string& tenant, int64_t amount) {
    const std::scoped_lock lock(mutex_);
    const int64_t held = held_[tenant] += amount;
    total_ += amount;
    return 4 * held <= (has_several_tenants_ ? 3 : 4) * (limit_ - (total_ - held));
  }

  void Release(const std::string& tenant, int64_t amount) { Take(tenant, -amount); }

 private:
  const int64_t limit_;
  std::atomic<bool> has_several_tenants_;
  std::mutex mutex_;
  std::map<std::string, int64_t> held_;
  int64_t total_ = 0;
};

}  // namespace kvkeep
