#include "server/http/access.h"

#include <optional>
#include <utility>

#include "server/http/responses.h"

namespace kvkeep {
namespace {

HttpResponse BadKeyResponse() {
  HttpResponse response = ErrorResponse(
      401, "The request has no valid API key. Send one as 'Authorization: Bearer KEY'.", {},
      "invalid_api_key");
  response.headers.emplace_back("WWW-Authenticate", "Bearer");
  return response;
}

}  // namespace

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
  return {std::move(method), std::move(path), thread,
          [&tenants, handler = std::move(handler), reword = std::move(reword_error)](
              const HttpRequest& request, const Responder& responder) {
            const Status handled = handler({*tenants.Authenticate(request), request, responder});
            if (!handled) responder.Send(reword(ErrorResponse(handled.error())));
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

}  // namespace kvkeep
