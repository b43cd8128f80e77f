#include "server/http/tenants.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <chrono>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <system_error>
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

std::optional<HttpResponse> RefusalFor(const Tenant* tenant, Access access) {
  if (tenant == nullptr) return BadKeyResponse();
  if (access == Access::kAdmin && !tenant->admin) return AdminOnlyResponse();
  return std::nullopt;
}

}  // namespace

Result<Tenants> Tenants::Load(const std::string& api_key, const std::filesystem::path& file) {
  Tenants tenants;
  tenants.api_key_ = api_key;
  tenants.file_ = file;
  return tenants.Read().map([&] { return std::move(tenants); });
}

Status Tenants::Reload() {
  std::error_code ignored;  // Reading reports it.
  if (!std::filesystem::is_other(file_, ignored)) return Read();
  return Fail(ErrorCode::kInvalidArgument,
              file_.string() + " is not a regular file, so it cannot be read again");
}

Status Tenants::Read() {
  auto table = std::make_shared<Table>();
  if (!api_key_.empty()) {
    if (Status added = table->Add(DefaultTenant(), api_key_); !added) return added;
  }
  if (!file_.empty()) {
    const Result<std::string> text = ReadSmallFile(file_, kMaxFileBytes);
    if (!text) return Fail(text.error());
    if (const Status added = table->AddFromJson(*text); !added) {
      return Fail(ErrorCode::kInvalidArgument, file_.string() + ": " + added.error().message);
    }
  }
  if (!needs_key()) table->tenants.push_back(DefaultTenant());
  // With no file there is one tenant, for whom the operator's flag speaks.
  if (file_.empty()) table->tenants.front().kv_events = true;
  const std::scoped_lock lock(*mutex_);
  table_ = std::move(table);
  return {};
}

std::shared_ptr<const Tenants::Table> Tenants::table() const {
  const std::scoped_lock lock(*mutex_);
  return table_;
}

std::shared_ptr<const Tenant> Tenants::Authenticate(const HttpRequest& request) const {
  const std::shared_ptr<const Table> now = table();
  if (!needs_key()) return {now, &now->tenants.front()};
  const auto found = now->by_key.find(KeyDigest(SentKey(request)));
  if (found == now->by_key.end()) return nullptr;
  return {now, &now->tenants[found->second]};
}

// No message holds a key.
Status Tenants::Table::Add(Tenant tenant, std::string_view api_key) {
  const auto refuse = [&](std::string_view problem) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("The tenant {:?} {}.", tenant.name, problem));
  };
  const auto visible = [](char letter) { return letter > ' ' && letter <= '~'; };
  if (api_key.empty() || !std::ranges::all_of(api_key, visible)) {
    return refuse("needs an API key of ASCII characters with no spaces");
  }
  if (std::ranges::count(tenants, tenant.name, &Tenant::name) > 0) {
    return refuse("is defined twice");
  }
  if (!by_key.emplace(KeyDigest(api_key), tenants.size()).second) {
    return refuse("has the same API key as another");
  }
  tenants.push_back(std::move(tenant));
  return {};
}

Status Tenants::Table::AddFromJson(std::string_view text) {
  const Result<Json> document = ParseJson(text, "The file");
  if (!document) return Fail(document.error());
  const Field root(*document, "The file");
  root.RejectOtherKeys({"tenants"});
  const Field list = root["tenants"];
  const size_t count = list.Required().ArraySize(kMaxTenants);
  // Nobody could call the server. But beside --api-key, the file's last key can be revoked.
  if (count == 0 && tenants.empty()) list.Reject("must not be empty without --api-key");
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
  auto check_head = [&tenants, access, reword_error](const HttpRequest& head) {
    std::optional<HttpResponse> refusal = RefusalFor(tenants.Authenticate(head).get(), access);
    if (refusal) refusal = reword_error(std::move(*refusal));
    return refusal;
  };
  const auto log = std::make_shared<RefusalLog>(method + " " + path);
  return {std::move(method), std::move(path), thread,
          [&tenants, access, log, handler = std::move(handler), reword = std::move(reword_error)](
              const HttpRequest& request, const Responder& responder) {
            // The key may have been revoked since the head came.
            const std::shared_ptr<const Tenant> tenant = tenants.Authenticate(request);
            if (auto refusal = RefusalFor(tenant.get(), access)) {
              return responder.Send(reword(std::move(*refusal)));
            }
            const Status handled = handler({*tenant, request, responder});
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
                const auto tenant = tenants.Authenticate(head);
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
