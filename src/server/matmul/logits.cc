#include "server/matmul/logits.h"

#include <algorithm>
#include <limits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "server/matmul/logits.cc"
#include <hwy/foreach_target.h>

#include "lib/attention/softmax-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvkeep::kernels::HWY_NAMESPACE {
namespace {

constexpr float kNever = -std::numeric_limits<float>::infinity();

// Lanes past the end read as kNever.
HWY_INLINE Floats LoadFrom(std::span<const float> logits, size_t first) {
  if (first + kLanes <= logits.size()) return hn::LoadU(kFloats, &logits[first]);
  const std::span rest = logits.subspan(std::min(first, logits.size()));
  return hn::LoadNOr(hn::Set(kFloats, kNever), kFloats, rest.data(), rest.size());
}

// Unlike hn::Max, this gives `other` for a NaN on every instruction set.
HWY_INLINE Floats LargerOf(Floats maybe_nan, Floats other) {
  return hn::IfThenElse(hn::Gt(maybe_nan, other), maybe_nan, other);
}

int64_t RunIndexOfLargest(std::span<const float> logits) {
  Floats largest = hn::Set(kFloats, kNever);
  for (size_t first = 0; first < logits.size(); first += kLanes) {
    largest = LargerOf(LoadFrom(logits, first), largest);
  }
  largest = hn::MaxOfLanes(kFloats, largest);
  if (hn::GetLane(largest) == kNever) return 0;
  for (int64_t first = 0;; first += kLanes) {
    const int64_t lane = hn::FindFirstTrue(kFloats, hn::Eq(LoadFrom(logits, first), largest));
    if (lane >= 0) return first + lane;
  }
}

float RunWeighLogits(std::span<const float> logits, float highest, float temperature,
                     float* weights) {
  const float scale = std::min(kLog2E / temperature, std::numeric_limits<float>::max());
  TileRow sums;
  for (Floats& sum : sums.vectors) sum = hn::Zero(kFloats);
  for (size_t first = 0; first < logits.size(); first += kTileWidth) {
    HWY_UNROLL(4)
    for (size_t v = 0; v < kVectors; ++v) {
      const size_t start = std::min(first + v * kLanes, logits.size());
      const Floats below = hn::Sub(LoadFrom(logits, start), hn::Set(kFloats, highest));
      const Floats weight =
          Exp2(LargerOf(hn::Mul(below, hn::Set(kFloats, scale)), hn::Set(kFloats, kNever)));
      if (start + kLanes <= logits.size()) {
        hn::StoreU(weight, kFloats, weights + start);
      } else {
        hn::StoreN(weight, kFloats, weights + start, logits.size() - start);
      }
      sums.vectors[v] = hn::Add(sums.vectors[v], weight);
    }
  }
  return SumOf(sums);
}

}  // namespace
}  // namespace kvkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvkeep::kernels {

HWY_EXPORT(RunIndexOfLargest);
HWY_EXPORT(RunWeighLogits);

int64_t IndexOfLargest(std::span<const float> logits) {
  return HWY_DYNAMIC_DISPATCH(RunIndexOfLargest)(logits);
}

float WeighLogits(std::span<const float> logits, float highest, float temperature, float* weights) {
  return HWY_DYNAMIC_DISPATCH(RunWeighLogits)(logits, highest, temperature, weights);
}

}  // namespace kvkeep::kernels
#endif
