#include "server/http/tenants.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <chrono>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "lib/base/files.h"
#include "lib/base/strings.h"
#include "lib/base/units.h"
#include "server/http/refusal_log.h"

namespace kvkeep {
namespace {

constexpr size_t kMaxFileBytes = 4 << 20;
constexpr size_t kMaxTenants = 1000;
constexpr size_t kMaxNameBytes = 256;
constexpr size_t kMaxKeyBytes = 1024;

Tenant DefaultTenant() { return {.name = "default", .admin = true, .min_priority = INT32_MIN}; }

Digest KeyDigest(std::string_view api_key) { return Hasher().Add("api_key", api_key).Finish(); }

// Anthropic's clients send it in a header of its own.
std::string_view SentKey(const HttpRequest& request) {
  const std::string_view header = request.Header("authorization");
  const size_t space = header.find(' ');
  const size_t key_at = header.find_first_not_of(' ', space);
  const bool bearer =
      key_at != std::string_view::npos && ToLower(header.substr(0, space)) == "bearer";
  return bearer ? header.substr(key_at) : request.Header("x-api-key");
}

int64_t ReadQuota(const Field& quota) {
  if (!quota.is_string()) return quota.Integer(1, INT64_MAX).value_or(0);
  const int64_t bytes = ParseByteSize(*quota.String()).value_or(0);
  if (bytes == 0) quota.Reject("must be a size above zero, such as \"512MiB\"");
  return bytes;
}

HttpResponse BadKeyResponse() {
  HttpResponse response = ErrorResponse(
      401, "The request has no valid API key. Send one as 'Authorization: Bearer KEY'.", {},
      "invalid_api_key");
  response.headers.emplace_back("WWW-Authenticate", "Bearer");
  return response;
}

}  // namespace

Result<Tenants> Tenants::Load(const std::string& api_key, const std::filesystem::path& file) {
  Tenants tenants;
  if (!api_key.empty()) {
    if (Status added = tenants.Add(DefaultTenant(), api_key); !added) return Fail(added.error());
  }
  if (!file.empty()) {
    const Result<std::string> text = ReadSmallFile(file, kMaxFileBytes);
    if (!text) return Fail(text.error());
    if (const Status added = tenants.AddFromJson(*text); !added) {
      return Fail(ErrorCode::kInvalidArgument, file.string() + ": " + added.error().message);
    }
  }
  if (tenants.tenants_.empty()) tenants.tenants_.push_back(DefaultTenant());
  // With no file there is one tenant, for whom the operator's flag speaks.
  if (file.empty()) tenants.tenants_.front().kv_events = true;
  return tenants;
}

const Tenant* Tenants::Authenticate(const HttpRequest& request) const {
  if (!needs_key()) return &tenants_.front();
  const auto found = by_key_.find(KeyDigest(SentKey(request)));
  return found == by_key_.end() ? nullptr : &tenants_[found->second];
}

// No message holds a key.
Status Tenants::Add(Tenant tenant, std::string_view api_key) {
  const auto refuse = [&](std::string_view problem) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("The tenant {:?} {}.", tenant.name, problem));
  };
  const auto visible = [](char letter) { return letter > ' ' && letter <= '~'; };
  if (api_key.empty() || !std::ranges::all_of(api_key, visible)) {
    return refuse("needs an API key of ASCII characters with no spaces");
  }
  if (std::ranges::count(tenants_, tenant.name, &Tenant::name) > 0) {
    return refuse("is defined twice");
  }
  if (!by_key_.emplace(KeyDigest(api_key), tenants_.size()).second) {
    return refuse("has the same API key as another");
  }
  tenants_.push_back(std::move(tenant));
  return {};
}

Status Tenants::AddFromJson(std::string_view text) {
  const Result<Json> document = ParseJson(text, "The file");
  if (!document) return Fail(document.error());
  const Field root(*document, "The file");
  root.RejectOtherKeys({"tenants"});
  const Field list = root["tenants"];
  const size_t count = list.Required().ArraySize(kMaxTenants);
  // An empty list must not leave the server open to all.
  if (count == 0) list.Reject("must not be empty");
  for (size_t i = 0; i < count; ++i) {
    const Field entry = list[i];
    entry.Required().RejectOtherKeys(
        {"name", "api_key", "cache_quota", "admin", "min_priority", "kv_events"});
    Tenant tenant{.name = entry["name"].Required().String(kMaxNameBytes).value_or(""),
                  .cache_quota_bytes = ReadQuota(entry["cache_quota"]),
                  .admin = entry["admin"].Bool().value_or(false),
                  .kv_events = entry["kv_events"].Bool().value_or(false)};
    tenant.min_priority = static_cast<int32_t>(
        entry["min_priority"].Integer(INT32_MIN, INT32_MAX).value_or(tenant.admin ? INT32_MIN : 0));
    if (tenant.name.empty()) entry["name"].Reject("must not be empty");
    const std::string api_key = entry["api_key"].Required().String(kMaxKeyBytes).value_or("");
    if (api_key.empty()) entry["api_key"].Reject("must not be empty");
    if (!root.status()) break;
    if (Status added = Add(std::move(tenant), api_key); !added) return added;
  }
  return root.status();
}

Route GuardedRoute(std::string method, std::string path, Route::Thread thread,
                   const Tenants& tenants, Access access,
                   std::function<Status(const Call&)> handler,
                   std::function<HttpResponse(HttpResponse)> reword_error) {
  auto check_head = [&tenants, access,
                     reword_error](const HttpRequest& head) -> std::optional<HttpResponse> {
    const Tenant* tenant = tenants.Authenticate(head);
    if (tenant == nullptr) return reword_error(BadKeyResponse());
    if (access == Access::kAdmin && !tenant->admin) return reword_error(AdminOnlyResponse());
    return std::nullopt;
  };
  const auto log = std::make_shared<RefusalLog>(method + " " + path);
  return {std::move(method), std::move(path), thread,
          [&tenants, log, handler = std::move(handler), reword = std::move(reword_error)](
              const HttpRequest& request, const Responder& responder) {
            const Status handled = handler({*tenants.Authenticate(request), request, responder});
            if (handled) return;
            HttpResponse response = ErrorResponse(handled.error());
            if (response.status == 400) {
              const auto line = log->LineFor(handled.error(), std::chrono::steady_clock::now());
              if (line) spdlog::warn("{}", *line);
            }
            responder.Send(reword(std::move(response)));
          },
          std::move(check_head)};
}

HttpService ServiceFor(const Tenants& tenants, std::vector<Route> routes) {
  return {.routes = std::move(routes),
          .format_error = [](int status,
                             std::string_view message) { return ErrorResponse(status, message); },
          .tenant_of =
              [&tenants](const HttpRequest& head) {
                const Tenant* tenant = tenants.Authenticate(head);
                return tenant == nullptr ? std::nullopt : std::optional(tenant->name);
              },
          .has_several_tenants = tenants.all().size() > 1};
}

HttpResponse AdminOnlyResponse() {
  return ErrorResponse(403, "This needs an admin's API key.", {}, "admin_key_required");
}

// vLLM's `priority`, where lower goes first. OpenAI's `flex` tier is background work, so at
// least 1.
int32_t ReadPriority(const Field& body) {
  const auto priority =
      static_cast<int32_t>(body["priority"].Integer(INT32_MIN, INT32_MAX).value_or(0));
  return body["service_tier"].String(64) == "flex" ? std::max(priority, 1) : priority;
}

std::string ReadCacheSalt(const Field& body) {
  constexpr size_t kMaxSaltBytes = 1024;
  const std::optional<std::string> salt = body["cache_salt"].String(kMaxSaltBytes);
  if (salt == "") body["cache_salt"].Reject("must not be empty");
  return salt.value_or("");
}

}  // namespace kvkeep
