// Who may call the server, and whose cache a call uses. Immutable once the server runs.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/result.h"
#include "lib/base/digest.h"
#include "server/http/http.h"

namespace kvkeep {

struct Tenant {
  std::string name;               // Names its cache, so a new API key keeps that.
  int64_t cache_quota_bytes = 0;  // 0 is no quota.
  bool admin = false;
  int32_t min_priority = 0;  // The best that it gets, whatever a request asks for.
};

class Tenants {
 public:
  // `api_key` is the key of an admin called "default". With neither it nor a file, every caller is
  // that admin.
  static Result<Tenants> Load(const std::string& api_key, const std::filesystem::path& file);

  bool needs_key() const { return !by_key_.empty(); }
  const std::vector<Tenant>& all() const { return tenants_; }

  // Null if the request has no valid key.
  const Tenant* Authenticate(const HttpRequest& request) const;

 private:
  Status Add(Tenant tenant, std::string_view api_key);
  Status AddFromJson(std::string_view text);

  std::vector<Tenant> tenants_;
  std::map<std::string, size_t> by_name_;
  // By digest, so that the time that a look-up takes says nothing about any key.
  std::map<Digest, size_t> by_key_;
};

}  // namespace kvkeep
