#include "server/access.h"

#include <utility>

#include "server/responses.h"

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
  return {std::move(method), std::move(path), thread,
          [&tenants, access, handler = std::move(handler), reword = std::move(reword_error)](
              const HttpRequest& request, const Responder& responder) {
            const Tenant* tenant = tenants.Authenticate(request);
            if (tenant == nullptr) return responder.Send(reword(BadKeyResponse()));
            if (access == Access::kAdmin && !tenant->admin) {
              return responder.Send(reword(AdminOnlyResponse()));
            }
            const Status handled = handler({*tenant, request, responder});
            if (!handled) responder.Send(reword(ErrorResponse(handled.error())));
          }};
}

HttpResponse AdminOnlyResponse() {
  return ErrorResponse(403, "This needs an admin's API key.", {}, "admin_key_required");
}

}  // namespace kvkeep
