// The live page: static files, built into the program, whose script draws what /metrics reports.
#pragma once

#include <vector>

#include "server/http/http.h"

namespace kvkeep {

// `/`, and its files under `/page/`. They hold no data, so they need no key. Safe from any thread.
std::vector<Route> PageRoutes();

}  // namespace kvkeep
