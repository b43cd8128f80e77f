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
#include <utility>

#include "lib/attention/attention_plan.h"
#include "lib/attention/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvkeep::kernels::HWY_NAMESPACE {

inline constexpr float kLog2E = std::numbers::log2e_v<float>;

// 2^x for x <= 0, to a relative error of 3e-7. Exactly 1 at 0, and exactly 0 below -80: a weight
// times a 16-bit value then never underflows, which would be slow and could flip a zero's sign.
// It is one long chain of steps, so several vectors go through it side by side.
template <int kCount>
HWY_INLINE void Exp2InPlace(Floats* x) {
  // Adding this rounds to an integer, and leaves that plus the exponent's bias in the low bits.
  const Floats shifter = hn::Set(kFloats, 0x1.8p23F + 127);
  // The Taylor series: ln(2)^n / n!.
  constexpr float kTerms[] = {
      1, 6.9314718e-1F, 2.4022651e-1F, 5.5504109e-2F, 9.6181291e-3F, 1.3333558e-3F, 1.5403530e-4F};
  Floats series[kCount];
  Floats powers[kCount];
  HWY_UNROLL(8)
  for (int i = 0; i < kCount; ++i) {
    x[i] = hn::IfThenElse(hn::Lt(x[i], hn::Set(kFloats, -80)), hn::Set(kFloats, -127), x[i]);
    const Floats shifted = hn::Add(x[i], shifter);
    powers[i] = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kInts, shifted)));
    x[i] = hn::Sub(x[i], hn::Sub(shifted, shifter));
    series[i] = hn::Set(kFloats, kTerms[6]);
  }
  HWY_UNROLL(6)
  for (int term = 5; term >= 0; --term) {
    HWY_UNROLL(8)
    for (int i = 0; i < kCount; ++i) {
      series[i] = InOrder(hn::MulAdd(series[i], x[i], hn::Set(kFloats, kTerms[term])));
    }
  }
  HWY_UNROLL(8)
  for (int i = 0; i < kCount; ++i) x[i] = hn::Mul(series[i], powers[i]);
}

HWY_INLINE Floats Exp2(Floats x) {
  Exp2InPlace<1>(&x);
  return x;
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

inline constexpr int64_t kSideBySide = kRegisters / 4;

template <int kCount>
HWY_INLINE void WeighVectors(float* scores, Floats max, TileRow& sums) {
  Floats weights[kCount];
  HWY_UNROLL(8)
  for (ptrdiff_t v = 0; v < kCount; ++v)
    weights[v] = hn::Sub(hn::LoadU(kFloats, scores + v * kLanes), max);
  Exp2InPlace<kCount>(weights);
  HWY_UNROLL(8)
  for (ptrdiff_t v = 0; v < kCount; ++v) {
    hn::StoreU(weights[v], kFloats, scores + v * kLanes);
    sums.vectors[v % kVectors] = hn::Add(sums.vectors[v % kVectors], weights[v]);
  }
}

// Turns `rows` rows of `size` scores into weights, and writes their normalizers `stride` floats
// apart. Scores of minus infinity change nothing, however many there are, because the sum runs over
// 16 lanes that are fixed by position. All maxima come first, so that no row waits for its own.
HWY_INLINE void WeighScores(float* scores, int64_t rows, int64_t size, float* normalizers,
                            int64_t stride) {
  for (int64_t row = 0; row < rows; ++row) {
    const float* from = scores + row * kScoreStride;
    Floats early = hn::Set(kFloats, kNoScores.max);
    Floats late = early;
    HWY_UNROLL(4)
    for (int64_t i = 0; i < size / 2; i += kLanes) {
      early = hn::Max(early, hn::LoadU(kFloats, from + i));
      late = hn::Max(late, hn::LoadU(kFloats, from + size - kLanes - i));
    }
    reinterpret_cast<Normalizer*>(normalizers + row * stride)->max =
        hn::GetLane(hn::MaxOfLanes(kFloats, hn::Max(early, late)));
  }
  for (int64_t row = 0; row < rows; ++row, scores += kScoreStride) {
    auto& normalizer = *reinterpret_cast<Normalizer*>(normalizers + row * stride);
    const Floats max = hn::Set(kFloats, normalizer.max);
    TileRow sums;
    HWY_UNROLL(4)
    for (Floats& sum : sums.vectors) sum = hn::Zero(kFloats);
    int64_t i = 0;
    for (; i + kSideBySide * kLanes <= size; i += kSideBySide * kLanes) {
      WeighVectors<kSideBySide>(scores + i, max, sums);
    }
    for (; i < size; i += kTileWidth) WeighVectors<kVectors>(scores + i, max, sums);
    normalizer.sum = SumOf(sums);
  }
}

HWY_INLINE Normalizer& NormalizerOf(float* partial, int64_t padded_dim) {
  return *reinterpret_cast<Normalizer*>(partial + padded_dim);
}

// Adds each listed partial of `next` to that of `merged`. Partials are `stride` floats apart.
HWY_INLINE void MergePartials(float* next, float* merged, std::span<const int32_t> listed,
                              int64_t stride, int64_t padded_dim) {
  float weights[2 * kTaskQueries + kLanes] = {};  // [listed][old, new]
  for (size_t i = 0; i < listed.size(); ++i) {
    const float added = NormalizerOf(next + listed[i] * stride, padded_dim).max;
    float& max = NormalizerOf(merged + listed[i] * stride, padded_dim).max;
    const float old = std::exchange(max, std::max(max, added));
    weights[2 * i] = old - max;
    weights[2 * i + 1] = added - max;
  }
  for (size_t i = 0; i < 2 * listed.size(); i += kLanes) {
    hn::StoreU(Exp2(hn::LoadU(kFloats, weights + i)), kFloats, weights + i);
  }
  for (size_t i = 0; i < listed.size(); ++i) {
    float* from = next + listed[i] * stride;
    float* to = merged + listed[i] * stride;
    float& sum = NormalizerOf(to, padded_dim).sum;
    sum = sum * weights[2 * i] + NormalizerOf(from, padded_dim).sum * weights[2 * i + 1];
    const Floats old_weight = hn::Set(kFloats, weights[2 * i]);
    const Floats new_weight = hn::Set(kFloats, weights[2 * i + 1]);
    for (int64_t d = 0; d < padded_dim; d += kLanes) {
      const Floats old_part = hn::Mul(hn::LoadU(kFloats, to + d), old_weight);
      hn::StoreU(hn::MulAdd(hn::LoadU(kFloats, from + d), new_weight, old_part), kFloats, to + d);
    }
  }
}

}  // namespace kvkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
