// The layout of packed weights. Private to this folder.
//
// Rows are taken 16 at a time, as a panel, and the last panel is padded with zeros. Within a panel
// the row varies fastest, so each vector lane owns one output and no sum ever crosses lanes.
// A panel of floats is [column][row]; slabs.h has the quantised ones.
#pragma once

#include <cstdint>

#include "server/matmul/packed_weights.h"

namespace kvkeep::kernels {

inline constexpr int64_t kPanelRows = 16;
// A kernel takes a strip of up to this many panels at a time.
inline constexpr int kMaxStripPanels = 2;
// Activations are prepared for a product in runs of this many columns.
inline constexpr int64_t kInputColumns = 32;

int64_t PanelBytes(const WeightShape& shape);

}  // namespace kvkeep::kernels
