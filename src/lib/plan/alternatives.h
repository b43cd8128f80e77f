// What paging, each KV type, a shared prefix and the tiers would add to a plan.
#pragma once

#include <vector>

#include "lib/plan/footprint.h"
#include "lib/plan/plan.h"

namespace kvkeep::plan {

// The plan's options, with `format`, on each of `cards`.
Result<Footprint> FootprintOf(const Plan& plan, KvFormat format, int32_t cards);

// Each KV type that the model's heads allow, and the plan's own pair of them.
std::vector<KvFormat> FormatsToCompare(const Plan& plan);

// `plan` has its model, options and hardware, and a footprint.
std::vector<Alternative> ListAlternatives(const Plan& plan);

}  // namespace kvkeep::plan
