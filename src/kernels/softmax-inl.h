// One query's softmax over one segment, and the merging of segments. Compiled once for each
// instruction set. Scores are in units of log 2, and no step depends on the vector width.
#if defined(KVKEEP_KERNELS_SOFTMAX_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KVKEEP_KERNELS_SOFTMAX_INL_H
#undef KVKEEP_KERNELS_SOFTMAX_INL_H
#else
#define KVKEEP_KERNELS_SOFTMAX_INL_H
#endif

#include <algorithm>
#include <limits>
#include <numbers>
#include <span>

#include "kernels/attention_plan.h"
#include "kernels/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvkeep::kernels::HWY_NAMESPACE {

inline constexpr float kLog2E = std::numbers::log2e_v<float>;

// 2^x for x <= 0, to a relative error of 3e-7. Exactly 1 at 0, and exactly 0 below -80: a weight
// times a 16-bit value then never underflows, which would be slow and could flip a zero's sign.
HWY_INLINE Floats Exp2(Floats x) {
  // Adding this rounds to an integer, and leaves that plus the exponent's bias in the low bits.
  const Floats shifter = hn::Set(kFloats, 0x1.8p23F + 127);
  const Floats shifted = hn::Add(x, shifter);
  const Floats fraction = hn::Sub(x, hn::Sub(shifted, shifter));
  // The Taylor series: ln(2)^n / n!.
  Floats series = hn::Set(kFloats, 1.5403530e-4F);
  series = hn::MulAdd(series, fraction, hn::Set(kFloats, 1.3333558e-3F));
  series = hn::MulAdd(series, fraction, hn::Set(kFloats, 9.6181291e-3F));
  series = hn::MulAdd(series, fraction, hn::Set(kFloats, 5.5504109e-2F));
  series = hn::MulAdd(series, fraction, hn::Set(kFloats, 2.4022651e-1F));
  series = hn::MulAdd(series, fraction, hn::Set(kFloats, 6.9314718e-1F));
  series = hn::MulAdd(series, fraction, hn::Set(kFloats, 1));
  const Floats power = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kInts, shifted)));
  return hn::IfThenZeroElse(hn::Lt(x, hn::Set(kFloats, -80)), hn::Mul(series, power));
}

HWY_INLINE float Exp2(float x) { return hn::GetLane(Exp2(hn::Set(kFloats, x))); }

// The spans below are whole tiles.

// score = cap * tanh(score).
HWY_INLINE void CapScores(std::span<float> scores, float cap) {
  const Floats one = hn::Set(kFloats, 1);
  for (size_t i = 0; i < scores.size(); i += kLanes) {
    const Floats score = hn::LoadU(kFloats, &scores[i]);
    const Floats decay = Exp2(hn::Mul(hn::Abs(score), hn::Set(kFloats, -2 * kLog2E)));
    const Floats tanh = hn::CopySign(hn::Div(hn::Sub(one, decay), hn::Add(one, decay)), score);
    hn::StoreU(hn::Mul(tanh, hn::Set(kFloats, cap)), kFloats, &scores[i]);
  }
}

// `first_offset` is the first score's position less the query's.
HWY_INLINE void AddAlibi(std::span<float> scores, float slope, int32_t first_offset) {
  for (size_t i = 0; i < scores.size(); i += kLanes) {
    const Floats offset =
        hn::ConvertTo(kFloats, hn::Iota(kInts, first_offset + static_cast<int32_t>(i)));
    const Floats score = hn::LoadU(kFloats, &scores[i]);
    hn::StoreU(hn::MulAdd(offset, hn::Set(kFloats, slope), score), kFloats, &scores[i]);
  }
}

// Of a segment in which a query finds nothing but holes.
inline constexpr Normalizer kNoScores{std::numeric_limits<float>::lowest(), 0};

// Turns scores into weights. Scores of minus infinity change nothing, however many there are,
// because the sum runs over 16 lanes that are fixed by position.
HWY_INLINE Normalizer WeighScores(std::span<float> scores) {
  Floats lanes[kVectors];
  HWY_UNROLL(4)
  for (size_t v = 0; v < kVectors; ++v) lanes[v] = hn::LoadU(kFloats, &scores[v * kLanes]);
  for (size_t i = kTileWidth; i < scores.size(); i += kTileWidth) {
    HWY_UNROLL(4)
    for (size_t v = 0; v < kVectors; ++v) {
      lanes[v] = hn::Max(lanes[v], hn::LoadU(kFloats, &scores[i + v * kLanes]));
    }
  }
  Floats max = hn::Set(kFloats, kNoScores.max);
  HWY_UNROLL(4)
  for (Floats& lane : lanes) {
    max = hn::Max(max, lane);
    lane = hn::Zero(kFloats);
  }
  max = hn::MaxOfLanes(kFloats, max);

  for (size_t i = 0; i < scores.size(); i += kTileWidth) {
    HWY_UNROLL(4)
    for (size_t v = 0; v < kVectors; ++v) {
      const Floats weight = Exp2(hn::Sub(hn::LoadU(kFloats, &scores[i + v * kLanes]), max));
      hn::StoreU(weight, kFloats, &scores[i + v * kLanes]);
      lanes[v] = hn::Add(lanes[v], weight);
    }
  }
  float sums[kTileWidth];
  HWY_UNROLL(4)
  for (size_t v = 0; v < kVectors; ++v) hn::StoreU(lanes[v], kFloats, &sums[v * kLanes]);
  HWY_UNROLL(4)
  for (int half = kTileWidth / 2; half > 0; half /= 2) {
    HWY_UNROLL(8)
    for (int i = 0; i < half; ++i) sums[i] += sums[i + half];
  }
  return {hn::GetLane(max), sums[0]};
}

HWY_INLINE Normalizer& NormalizerOf(float* partial, int64_t padded_dim) {
  return *reinterpret_cast<Normalizer*>(partial + padded_dim);
}

HWY_INLINE void MergePartial(float* next, float* merged, int64_t padded_dim) {
  const Normalizer added = NormalizerOf(next, padded_dim);
  Normalizer& total = NormalizerOf(merged, padded_dim);
  const float max = std::max(total.max, added.max);
  const Floats old_weight = Exp2(hn::Set(kFloats, total.max - max));
  const Floats new_weight = Exp2(hn::Set(kFloats, added.max - max));
  total = {max, total.sum * hn::GetLane(old_weight) + added.sum * hn::GetLane(new_weight)};
  for (int64_t i = 0; i < padded_dim; i += kLanes) {
    const Floats old_part = hn::Mul(hn::LoadU(kFloats, merged + i), old_weight);
    hn::StoreU(hn::MulAdd(hn::LoadU(kFloats, next + i), new_weight, old_part), kFloats, merged + i);
  }
}

}  // namespace kvkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
