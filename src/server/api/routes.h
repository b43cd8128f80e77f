// The server's table of routes.
#pragma once

#include "server/generation/served_model.h"
#include "server/http/http.h"

namespace kvkeep {

// The service borrows `model`.
HttpService MakeService(const ServedModel& model);

}  // namespace kvkeep
