// One query's softmax over one segment, and the merging of segments. Compiled once for each
// instruction set. Scores are in units of log 2, and no step depends on the vector width.
#if defined(KVKEEP_KERNELS_SOFTMAX_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KVKEEP_KERNELS_SOFTMAX_INL_H
#undef KVKEEP_KERNELS_SOFTMAX_INL_H
#else
#define KVKEEP_KERNELS_SOFTMAX_INL_H
#endif

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>
#include <utility>

#include "lib/attention/attention_plan.h"
#include "lib/attention/exp2-inl.h"
#include "lib/attention/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvkeep::kernels::HWY_NAMESPACE {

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

// Of a segment in which a query sees nothing, or only holes.
inline constexpr Normalizer kNoScores{std::numeric_limits<float>::lowest(), 0};

// Turns a query's integer sums into scores, and returns the highest. `biases` are for each tile.
template <bool kBiased>
HWY_INLINE float ScaleScores(std::span<float> scores, float query_unit, const float* key_units,
                             const float* biases) {
  TileRow highest = TileRowOf(kNoScores.max);
  const Floats unit = hn::Set(kFloats, query_unit);
  const size_t size = scores.size();
  HWY_UNROLL(2)
  for (size_t first = 0; first < size; first += kTileWidth) {
    HWY_UNROLL(4)
    for (size_t v = 0; v < kVectors; ++v) {
      const size_t i = first + v * kLanes;
      Floats score = hn::ConvertTo(kFloats, hn::BitCast(kInts, hn::LoadU(kFloats, &scores[i])));
      score = hn::Mul(score, hn::LoadU(kFloats, key_units + i));
      score = kBiased ? hn::MulAdd(score, unit, hn::Set(kFloats, biases[first / kTileWidth]))
                      : hn::Mul(score, unit);
      highest.vectors[v] = hn::Max(highest.vectors[v], score);
      hn::StoreU(score, kFloats, &scores[i]);
    }
  }
  HWY_UNROLL(4)
  for (int v = 1; v < kVectors; ++v)
    highest.vectors[0] = hn::Max(highest.vectors[0], highest.vectors[v]);
  return hn::GetLane(hn::MaxOfLanes(kFloats, highest.vectors[0]));
}

HWY_INLINE float HighestOf(std::span<const float> scores) {
  Floats highest = hn::Set(kFloats, kNoScores.max);
  for (size_t i = 0; i < scores.size(); i += kLanes) {
    highest = hn::Max(highest, hn::LoadU(kFloats, &scores[i]));
  }
  return hn::GetLane(hn::MaxOfLanes(kFloats, highest));
}

// Weights are made this many times too large, so that none times its value's unit is subnormal.
inline constexpr float kWeightBoost = 0x1p48F;

// A weight is 2^(score - max) to a relative error of 1e-4, which is about that of the rounding.
template <int kCount>
HWY_INLINE void WeighVectors(float* scores, const float* value_units, Floats max, TileRow& sums,
                             TileRow& squares) {
  constexpr float kTerms[] = {kWeightBoost, 0.69328293F * kWeightBoost, 0.24221096F * kWeightBoost,
                              0.05500893F * kWeightBoost};
  Floats weights[kCount];
  HWY_UNROLL(8)
  for (ptrdiff_t v = 0; v < kCount; ++v) {
    weights[v] = InOrder(
        hn::Max(hn::Sub(hn::LoadU(kFloats, scores + v * kLanes), max), hn::Set(kFloats, -127)));
  }
  Exp2BySeries<kCount>(weights, kTerms);
  HWY_UNROLL(8)
  for (ptrdiff_t v = 0; v < kCount; ++v) {
    const Floats scaled = hn::Mul(weights[v], hn::LoadU(kFloats, value_units + v * kLanes));
    hn::StoreU(scaled, kFloats, scores + v * kLanes);
    sums.vectors[v % kVectors] = hn::Add(sums.vectors[v % kVectors], weights[v]);
    squares.vectors[v % kVectors] = hn::MulAdd(scaled, scaled, squares.vectors[v % kVectors]);
  }
}

// Turns scores into weights times their values' units, and returns the factor that gives those
// `norm`. Fills in the rest of `normalizer` from its `max`. Scores of minus infinity change
// nothing, however many there are, because the sums run over 16 lanes that are fixed by position.
HWY_INLINE float WeighScores(std::span<float> scores, const float* value_units, float norm,
                             Normalizer& normalizer) {
  const Floats max = hn::Set(kFloats, normalizer.max);
  TileRow sums = TileRowOf(0);
  TileRow squares = TileRowOf(0x1p-60F);  // Too little to count, but never subnormal.
  size_t i = 0;
  for (; i + kSideBySide * kLanes <= scores.size(); i += kSideBySide * kLanes) {
    WeighVectors<kSideBySide>(&scores[i], value_units + i, max, sums, squares);
  }
  for (; i < scores.size(); i += kTileWidth) {
    WeighVectors<kVectors>(&scores[i], value_units + i, max, sums, squares);
  }
  const float unit = std::sqrt(SumOf(squares)) / norm;
  normalizer.sum = SumOf(sums) / kWeightBoost;
  normalizer.unit = unit / kWeightBoost;
  return 1 / unit;
}

HWY_INLINE Normalizer& NormalizerOf(float* partial, int64_t padded_dim) {
  return *reinterpret_cast<Normalizer*>(partial + padded_dim);
}

// Adds up to kTileQueries partials of one segment to those of `merged`, but for those without
// weight. Partials are `stride` floats apart.
HWY_INLINE void MergePartials(float* next, float* merged, int64_t count, int64_t stride,
                              int64_t padded_dim) {
  float weights[2 * kTileWidth] = {};  // [partial][old, new]
  static_assert(kTileQueries <= kTileWidth);
  for (int64_t i = 0; i < count; ++i) {
    const float added = NormalizerOf(next + i * stride, padded_dim).max;
    float& max = NormalizerOf(merged + i * stride, padded_dim).max;
    const float old = std::exchange(max, std::max(max, added));
    weights[2 * i] = old - max;
    weights[2 * i + 1] = added - max;
  }
  for (int64_t i = 0; i < 2 * count; i += kLanes) {
    hn::StoreU(Exp2(hn::LoadU(kFloats, weights + i)), kFloats, weights + i);
  }
  for (int64_t i = 0; i < count; ++i) {
    float* from = next + i * stride;
    float* to = merged + i * stride;
    const Normalizer added = NormalizerOf(from, padded_dim);
    if (added.sum == 0) continue;
    float& sum = NormalizerOf(to, padded_dim).sum;
    sum = sum * weights[2 * i] + added.sum * weights[2 * i + 1];
    const Floats old_weight = hn::Set(kFloats, weights[2 * i]);
    const Floats new_weight = hn::Set(kFloats, weights[2 * i + 1] * added.unit);
    HWY_UNROLL(2)
    for (int64_t d = 0; d < padded_dim; d += kLanes) {
      const Floats sums = hn::ConvertTo(kFloats, hn::BitCast(kInts, hn::LoadU(kFloats, from + d)));
      const Floats old_part = hn::Mul(hn::LoadU(kFloats, to + d), old_weight);
      hn::StoreU(hn::MulAdd(sums, new_weight, old_part), kFloats, to + d);
    }
  }
}

}  // namespace kvkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
