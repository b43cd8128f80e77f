#include "server/matmul/product_plan.h"

#include <hwy/base.h>

#include <algorithm>

#include "lib/base/check.h"
#include "server/matmul/panel.h"
#include "server/matmul/product.h"

namespace kvkeep::kernels {
namespace {

// Small tasks let a thread that falls behind be helped. A thread's own follow each other in memory.
constexpr int64_t kTaskWork = int64_t{1} << 14;  // Weights times tokens.
constexpr int64_t kMaxTasksPerThread = 18;
constexpr int64_t kMinOwnTokens = 96;
constexpr int64_t kMaxTaskTokens = 264;  // Their inputs stay in the second-level cache.

int64_t Bytes(int64_t count, int64_t columns, int64_t element_bytes) {
  return count * hwy::RoundUpTo(columns, kBlockColumns) * element_bytes;
}

int64_t SharedBytes(int64_t columns) { return Bytes(kBatchTokens, columns, sizeof(float)); }
int64_t OwnInputBytes(int64_t columns) { return Bytes(kGroupTokens, columns, sizeof(float)); }
int64_t ThreadBytes(int64_t columns) {
  return OwnInputBytes(columns) + Bytes(kMaxStripPanels * kPanelRows, columns, sizeof(int16_t));
}

}  // namespace

int64_t ProductScratchBytes(int64_t max_columns, int32_t threads) {
  return SharedBytes(max_columns) + threads * ThreadBytes(max_columns);
}

ProductScratch CarveProductScratch(std::span<std::byte> scratch, int64_t columns, int32_t thread) {
  KVKEEP_CHECK(scratch.size() >= ProductScratchBytes(columns, thread + 1));
  std::byte* own = scratch.data() + SharedBytes(columns) + thread * ThreadBytes(columns);
  return {scratch.data(), own, own + OwnInputBytes(columns)};
}

ProductPlan::ProductPlan(const WeightShape& shape, int64_t strip_panels, int64_t tokens,
                         int32_t threads, int64_t task_strips)
    : panels_(hwy::DivCeil(shape.rows, kPanelRows)),
      strip_panels_(strip_panels),
      strips_(hwy::DivCeil(panels_, strip_panels)),
      tokens_(tokens),
      threads_(threads) {
  const int64_t work = shape.rows * shape.columns * tokens;
  const int64_t per_thread = std::clamp<int64_t>(work / threads / kTaskWork, 1, kMaxTasksPerThread);
  // A thread that keeps to its own tokens takes no inputs from another core's cache, but it reads
  // and unpacks all the weights for them.
  token_parts_ = std::max(std::min<int64_t>(threads, tokens / kMinOwnTokens),
                          hwy::DivCeil(tokens, kMaxTaskTokens));
  panel_parts_ = std::min({strips_, threads * hwy::DivCeil(strips_, threads * task_strips),
                           hwy::DivCeil(threads * per_thread, token_parts_)});
  // Tokens are divided further when there are too few panels to go round.
  const int64_t enough = hwy::DivCeil(threads * std::min<int64_t>(per_thread, 4), panel_parts_);
  token_parts_ = std::min(hwy::DivCeil(tokens, kGroupTokens), std::max(token_parts_, enough));
}

ProductTask ProductPlan::Task(int64_t index) const {
  const int64_t panel_part = index % panel_parts_;
  const int64_t token_part = index / panel_parts_;
  const int64_t groups = hwy::DivCeil(tokens_, kGroupTokens);
  return {strips_ * panel_part / panel_parts_ * strip_panels_,
          std::min(panels_, strips_ * (panel_part + 1) / panel_parts_ * strip_panels_),
          groups * token_part / token_parts_ * kGroupTokens,
          std::min(tokens_, groups * (token_part + 1) / token_parts_ * kGroupTokens)};
}

std::pair<int64_t, int64_t> ProductPlan::FarPair(int64_t panel) const {
  const int64_t strip = panel / 2;
  const int64_t share = ((strip + 1) * threads_ - 1) / strips_;
  const int64_t first = strips_ * share / threads_;
  const int64_t strips = strips_ * (share + 1) / threads_ - first;
  const int64_t place = strip - first;
  // Strips at even places walk the first two quarters, and the others the last two.
  const int64_t even = (strips + 1) / 2;
  const int64_t start = 2 * first + place % 2 * 2 * even + place / 2;
  return {start, start + (place % 2 == 0 ? even : strips - even)};
}

}  // namespace kvkeep::kernels
