// The search for the smallest formats, layer by layer, whose loss is within a bound. It takes a
// fixed number of measurements, however many layers there are, and runs no model itself.
#pragma once

#include <functional>
#include <vector>

#include "kvkeep/layout.h"
#include "server/quality/formats.h"

namespace kvkeep::quality {

// Each gives the KL divergence of a setting that has one format for each layer.
struct Evaluators {
  std::function<Result<double>(const Formats&)> rough;  // Ranks layers; used up to 15 times.
  std::function<Result<double>(const Formats&)> full;   // Decides; used up to 8 times.
};

// The result is 16-bit throughout, or else `full` has found it within `max_kl` as a whole.
Result<Formats> FitFormats(const std::vector<LayerShape>& layers, double max_kl,
                           const Evaluators& evaluate);

}  // namespace kvkeep::quality
