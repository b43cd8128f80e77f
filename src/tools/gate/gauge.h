// How full an upstream engine is, from its page of Prometheus metrics.
#pragma once

#include <optional>
#include <string_view>

namespace kvkeep {

struct GaugeReading {
  double usage = 0;    // Of KV memory, from 0 to 1.
  double waiting = 0;  // Requests in the upstream's own queue; 0 if it does not say.
};

// Of several series the highest counts. Empty if the page has no number for KV usage.
std::optional<GaugeReading> ParseGauge(std::string_view page);

}  // namespace kvkeep
