// How RoPE turns a layer's keys. A plain value. A wrong description costs quantised keys some
// precision, but never gives a wrong sum.
#pragma once

#include <cstdint>
#include <vector>

namespace kvkeep {

struct Rope {
  std::vector<float> frequencies;  // [pair] Radians a position. Empty if there is no RoPE.
  int32_t first_channel = 0;
  bool interleaved = false;  // A pair is two neighbours, rather than one channel from each half.
};

}  // namespace kvkeep
