#include "server/matmul/rows.h"

#include <algorithm>
#include <cmath>
#include <limits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "server/matmul/rows.cc"
#include <hwy/foreach_target.h>

#include "server/matmul/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvkeep::kernels::HWY_NAMESPACE {
namespace {

void RunAdd(const float* left, const float* right, int64_t size, float* output) {
  ForEachVector(
      size, [&](auto at) HWY_ATTR { at.Store(hn::Add(at.Load(left), at.Load(right)), output); });
}

void RunMultiply(const float* left, const float* right, int64_t size, float* output) {
  ForEachVector(
      size, [&](auto at) HWY_ATTR { at.Store(hn::Mul(at.Load(left), at.Load(right)), output); });
}

void RunScale(const float* input, float factor, int64_t size, float* output) {
  const Floats scale = hn::Set(kFloats, factor);
  ForEachVector(size, [&](auto at) HWY_ATTR { at.Store(hn::Mul(at.Load(input), scale), output); });
}

// factor / (1 + e^-x). Only e^-|x| is taken, which cannot overflow: below zero, the fraction is
// widened by it.
HWY_INLINE Floats TimesSigmoid(Floats factor, Floats x) {
  const Floats decay = ExpOfMinusAbs(x);
  const Floats top = hn::IfNegativeThenElse(x, hn::Mul(factor, decay), factor);
  return hn::Div(top, hn::Add(hn::Set(kFloats, 1), decay));
}

void RunActivate(Activation activation, const float* input, int64_t size, float* output) {
  const auto apply = [&](const auto& function) HWY_ATTR {
    ForEachVector(size, [&](auto at) HWY_ATTR { at.Store(function(at.Load(input)), output); });
  };
  switch (activation) {
    case Activation::kSilu:
      return apply([](Floats x) HWY_ATTR { return TimesSigmoid(x, x); });
    case Activation::kSigmoid:
      return apply([](Floats x) HWY_ATTR { return TimesSigmoid(hn::Set(kFloats, 1), x); });
    case Activation::kSoftplus:
      return apply([](Floats x) HWY_ATTR { return Softplus(x); });
    case Activation::kRelu:
      return apply([](Floats x) HWY_ATTR { return Relu(x); });
  }
}

void RunSwiGlu(const float* gate, const float* up, int64_t size, float* output) {
  ForEachVector(size, [&](auto at) HWY_ATTR {
    const Floats x = at.Load(gate);
    at.Store(hn::Mul(TimesSigmoid(x, x), at.Load(up)), output);
  });
}

// The squares are summed in 16 lanes on every instruction set, so the order is the same on all.
HWY_INLINE float SumOfSquares(const float* input, int64_t size) {
  TileRow squares;
  for (Floats& sum : squares.vectors) sum = hn::Zero(kFloats);
  for (int64_t first = 0; first < size; first += kTileWidth) {
    HWY_UNROLL(4)
    for (int64_t v = 0; v < kVectors; ++v) {
      const int64_t start = std::min(first + v * kLanes, size);
      const Floats x = start + kLanes <= size ? hn::LoadU(kFloats, input + start)
                                              : hn::LoadN(kFloats, input + start, size - start);
      squares.vectors[v] = hn::MulAdd(x, x, squares.vectors[v]);
    }
  }
  return SumOf(squares);
}

void RunRmsNorm(const float* input, int64_t size, float epsilon, float* output) {
  const float mean = SumOfSquares(input, size) / static_cast<float>(size);
  RunScale(input, 1 / std::sqrt(mean + epsilon), size, output);
}

void RunL2Norm(const float* input, int64_t size, float epsilon, float* output) {
  RunScale(input, 1 / std::max(std::sqrt(SumOfSquares(input, size)), epsilon), size, output);
}

void RunRotate(const float* input, const float* cosines, const float* sines, int64_t size,
               bool interleaved, float* output) {
  const auto turn = [&](auto at, int64_t offset, Floats own, Floats partner) HWY_ATTR {
    const Floats straight = hn::Mul(own, at.Load(cosines + offset));
    at.Store(hn::MulAdd(partner, at.Load(sines + offset), straight), output + offset);
  };
  if (interleaved) {
    return ForEachVector(size, [&](auto at) HWY_ATTR {
      const Floats own = at.Load(input);
      turn(at, 0, own, hn::Reverse2(kFloats, own));
    });
  }
  ForEachVector(size / 2, [&](auto at) HWY_ATTR {
    const Floats low = at.Load(input);
    const Floats high = at.Load(input + size / 2);
    turn(at, 0, low, high);
    turn(at, size / 2, high, low);
  });
}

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

HWY_EXPORT(RunAdd);
HWY_EXPORT(RunMultiply);
HWY_EXPORT(RunScale);
HWY_EXPORT(RunActivate);
HWY_EXPORT(RunSwiGlu);
HWY_EXPORT(RunRmsNorm);
HWY_EXPORT(RunL2Norm);
HWY_EXPORT(RunRotate);
HWY_EXPORT(RunIndexOfLargest);
HWY_EXPORT(RunWeighLogits);

void AddRows(const float* left, const float* right, int64_t size, float* output) {
  HWY_DYNAMIC_DISPATCH(RunAdd)(left, right, size, output);
}

void MultiplyRows(const float* left, const float* right, int64_t size, float* output) {
  HWY_DYNAMIC_DISPATCH(RunMultiply)(left, right, size, output);
}

void ScaleRow(const float* input, float factor, int64_t size, float* output) {
  HWY_DYNAMIC_DISPATCH(RunScale)(input, factor, size, output);
}

void Activate(Activation activation, const float* input, int64_t size, float* output) {
  HWY_DYNAMIC_DISPATCH(RunActivate)(activation, input, size, output);
}

void SwiGlu(const float* gate, const float* up, int64_t size, float* output) {
  HWY_DYNAMIC_DISPATCH(RunSwiGlu)(gate, up, size, output);
}

void RmsNorm(const float* input, int64_t size, float epsilon, float* output) {
  HWY_DYNAMIC_DISPATCH(RunRmsNorm)(input, size, epsilon, output);
}

void L2Norm(const float* input, int64_t size, float epsilon, float* output) {
  HWY_DYNAMIC_DISPATCH(RunL2Norm)(input, size, epsilon, output);
}

void Rotate(const float* input, const float* cosines, const float* sines, int64_t size,
            bool interleaved, float* output) {
  HWY_DYNAMIC_DISPATCH(RunRotate)(input, cosines, sines, size, interleaved, output);
}

int64_t IndexOfLargest(std::span<const float> logits) {
  return HWY_DYNAMIC_DISPATCH(RunIndexOfLargest)(logits);
}

float WeighLogits(std::span<const float> logits, float highest, float temperature, float* weights) {
  return HWY_DYNAMIC_DISPATCH(RunWeighLogits)(logits, highest, temperature, weights);
}

}  // namespace kvkeep::kernels
#endif
