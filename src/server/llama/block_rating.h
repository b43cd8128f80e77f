// Rates blocks for a budget, by their stored values alone. A token stands out if its value points
// away from its head's mean direction, or is short, as those that draw much attention are. A block
// is as good as its best quarter. docs/internals/bounded-context.md has the figures.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "kvkeep/executor.h"
#include "lib/attention/paged_kv.h"

namespace kvkeep {

// Keys cover this, so change it with any change to the rule or its arithmetic.
inline constexpr std::string_view kRatingId = "distinct values 1";

// Executor::RateBlocks. `layers` are those of `layout`. Holes get the lowest rating.
std::vector<float> RateByValues(const Layout& layout, std::span<const PageTable> page_tables,
                                std::span<const kernels::PagedLayer> layers);

}  // namespace kvkeep
