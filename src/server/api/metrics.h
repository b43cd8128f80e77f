// GET /metrics and GET /health
#pragma once

#include "server/generation/served_model.h"
#include "server/http/http.h"

namespace kvkeep {

// Neither waits for the engine.
HttpResponse MetricsResponse(const ServedModel& model, bool names_tenants);
HttpResponse HealthResponse(const ServedModel& model);

}  // namespace kvkeep
