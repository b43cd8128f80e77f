// The engine and its tiers move real bytes, so a simulation gives them a small stand-in for the
// model: the same spans, with blocks of a page or a few, and every capacity and rate in proportion.
#pragma once

#include <cstdint>

#include "kvkeep/layout.h"
#include "tools/replay/simulation/deployment.h"

namespace kvkeep::sim {

class Miniature {
 public:
  explicit Miniature(const Deployment& deployment);

  const Layout& layout() const { return layout_; }

  // From a real size, or a real rate, to its stand-in.
  int64_t InPool(int64_t bytes) const { return Scale(bytes, pool_row_bytes_); }
  int64_t InTier(int64_t bytes) const { return Scale(bytes, tier_row_bytes_); }

 private:
  int64_t Scale(int64_t bytes, int64_t row_bytes) const;

  Layout layout_;
  int64_t pool_row_bytes_;
  int64_t tier_row_bytes_;
};

}  // namespace kvkeep::sim
