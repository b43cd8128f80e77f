// Routes that need an API key, wherever keys are set.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "kvkeep/result.h"
#include "server/http/http.h"
#include "server/http/tenants.h"

namespace kvkeep {

// An authenticated request. It borrows its parts for as long as its handler runs.
struct Call {
  const Tenant& tenant;
  const HttpRequest& request;
  const Responder& responder;
};

enum class Access { kTenant, kAdmin };

// The key is checked before the body is read.
// A handler that succeeds has answered, or has arranged to; one that fails has sent nothing.
// `reword_error` turns a refusal from OpenAI's shape into the route's own.
Route GuardedRoute(std::string method, std::string path, Route::Thread thread,
                   const Tenants& tenants, Access access,
                   std::function<Status(const Call&)> handler,
                   std::function<HttpResponse(HttpResponse)> reword_error = std::identity());

// Shares the server between `tenants`, which it borrows, and words errors as OpenAI does.
HttpService ServiceFor(const Tenants& tenants, std::vector<Route> routes);

HttpResponse AdminOnlyResponse();

}  // namespace kvkeep
