// The product for F32, F16 and BF16 weights.
#include <algorithm>
#include <cstring>

#include "server/matmul/product_plan.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "server/matmul/product_float.cc"
#include <hwy/foreach_target.h>

#include "server/matmul/batch-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvkeep::kernels::HWY_NAMESPACE {

template <typename T>
class FloatPanel {
 public:
  static constexpr int kPanels = 1;
  static constexpr int kTokens = kTileRows;
  static constexpr int kFarTokens = 0;

  struct Input {
    float values[kBlockColumns];
  };

  static void Encode(const float* from, int64_t columns, Input* to) {
    for (; columns >= kBlockColumns;
         columns -= kBlockColumns, from += kBlockColumns, to += kTokens) {
      std::memcpy(to->values, from, sizeof(Input));  // A constant size is inlined.
    }
    if (columns > 0) std::copy_n(from, columns, to->values);
  }

  FloatPanel(const Strip& strip, int64_t columns, int64_t /*tokens*/, std::byte* /*workspace*/)
      : weights_(strip.Panel<T>(0)), columns_(columns) {}

  template <int kRows>
  HWY_NOINLINE void Multiply(const Input* inputs, float* sums) const {
    Tile<kRows> tile;
    for (int64_t column = 0; column < columns_; column += kBlockColumns, inputs += kTileRows) {
      const T* weights = weights_ + column * kPanelRows;
      tile.template Accumulate<kBlockColumns, 1>(
          reinterpret_cast<const float*>(inputs), weights, kPanelRows,
          std::min(kBlockColumns, columns_ - column), weights + kWeightsAhead);
    }
    tile.Store(sums, kPanelRows);
  }

 private:
  static constexpr int64_t kWeightsAhead = kPrefetchBytes / sizeof(T);

  const T* weights_;
  int64_t columns_;
};

template void RunBatches<FloatPanel<float>>(const Product&, std::span<std::byte>, Team&);
template void RunBatches<FloatPanel<hwy::float16_t>>(const Product&, std::span<std::byte>, Team&);
template void RunBatches<FloatPanel<hwy::bfloat16_t>>(const Product&, std::span<std::byte>, Team&);

}  // namespace kvkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
