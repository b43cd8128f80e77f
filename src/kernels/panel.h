// The layout of packed weights. Private to this folder.
//
// Rows are taken 16 at a time, as a panel, and the last panel is padded with zeros. Within a panel
// the row varies fastest, so each vector lane owns one output and no sum ever crosses lanes.
// A panel of floats is [column][row]; a panel of Q8_0 is a run of `Q8Slab`; low_bit_slabs.h has
// the rest.
#pragma once

#include <cstdint>

#include "kernels/packed_weights.h"

namespace kvkeep::kernels {

inline constexpr int64_t kPanelRows = 16;
// A kernel takes a strip of up to this many panels at a time.
inline constexpr int kMaxStripPanels = 2;
inline constexpr int64_t kQ8Columns = 32;
// Activations are prepared for a product in runs of this many columns.
inline constexpr int64_t kInputColumns = 32;

// One Q8_0 block of each of a panel's rows.
struct Q8Slab {
  uint16_t scales[kPanelRows];  // 16-bit floats.
  int8_t quants[kQ8Columns / 2][kPanelRows][2];
};

int64_t PanelBytes(const WeightShape& shape);

}  // namespace kvkeep::kernels
