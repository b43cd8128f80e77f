// GET /v1/models and GET /v1/models/{id}
#pragma once

#include <string_view>
#include <vector>

#include "server/generation/served_model.h"
#include "server/http/http.h"

namespace kvkeep {

// They borrow `model`, and never wait for a worker.
std::vector<Route> ModelRoutes(const ServedModel& model);

// For a request that names another model than the one that is served.
HttpResponse ModelNotFoundResponse(const ServedModel& model, std::string_view name);

}  // namespace kvkeep
