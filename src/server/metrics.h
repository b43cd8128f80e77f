// GET /metrics and GET /health
#pragma once

#include "server/http.h"
#include "server/served_model.h"

namespace kvkeep {

// Neither waits for the engine.
HttpResponse MetricsResponse(const ServedModel& model, bool names_tenants);
HttpResponse HealthResponse(const ServedModel& model);

}  // namespace kvkeep
