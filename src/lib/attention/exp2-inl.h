// Powers of two, with the same bits at every vector width. Compiled once for each instruction set.
#if defined(KVKEEP_KERNELS_EXP2_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KVKEEP_KERNELS_EXP2_INL_H
#undef KVKEEP_KERNELS_EXP2_INL_H
#else
#define KVKEEP_KERNELS_EXP2_INL_H
#endif

#include <cstddef>
#include <numbers>

#include "lib/attention/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvkeep::kernels::HWY_NAMESPACE {

// As many vectors as fit the registers while they go through the series together.
inline constexpr int64_t kSideBySide = kRegisters / 4;

inline constexpr float kLog2E = std::numbers::log2e_v<float>;

// 2^x for x from -127 to 127, as a power of two times a series in what remains. Exactly 0 at -127.
// It is one long chain of steps, so several vectors go through it side by side.
template <int kCount, size_t kTerms>
HWY_INLINE void Exp2BySeries(Floats* x, const float (&terms)[kTerms]) {
  // Adding this rounds to an integer, and leaves that plus the exponent's bias in the low bits.
  const Floats shifter = hn::Set(kFloats, 0x1.8p23F + 127);
  Floats series[kCount];
  Floats powers[kCount];
  HWY_UNROLL(8)
  for (int i = 0; i < kCount; ++i) {
    const Floats shifted = hn::Add(x[i], shifter);
    powers[i] = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kInts, shifted)));
    x[i] = hn::Sub(x[i], hn::Sub(shifted, shifter));
    series[i] = hn::Set(kFloats, terms[kTerms - 1]);
  }
  HWY_UNROLL(6)
  for (int term = kTerms - 2; term >= 0; --term) {
    HWY_UNROLL(8)
    for (int i = 0; i < kCount; ++i) {
      series[i] = InOrder(hn::MulAdd(series[i], x[i], hn::Set(kFloats, terms[term])));
    }
  }
  HWY_UNROLL(8)
  for (int i = 0; i < kCount; ++i) x[i] = hn::Mul(series[i], powers[i]);
}

// 2^x for x <= 0, to a relative error of 3e-7. Exactly 1 at 0, and exactly 0 below -80: its product
// with a 16-bit value then never underflows, which would be slow and could flip a zero's sign.
template <int kCount>
HWY_INLINE void Exp2InPlace(Floats* x) {
  // The Taylor series: ln(2)^n / n!.
  constexpr float kTerms[] = {
      1, 6.9314718e-1F, 2.4022651e-1F, 5.5504109e-2F, 9.6181291e-3F, 1.3333558e-3F, 1.5403530e-4F};
  HWY_UNROLL(8)
  for (int i = 0; i < kCount; ++i) {
    x[i] = hn::IfThenElse(hn::Lt(x[i], hn::Set(kFloats, -80)), hn::Set(kFloats, -127), x[i]);
  }
  Exp2BySeries<kCount>(x, kTerms);
}

HWY_INLINE Floats Exp2(Floats x) {
  Exp2InPlace<1>(&x);
  return x;
}

HWY_INLINE float Exp2(float x) { return hn::GetLane(Exp2(hn::Set(kFloats, x))); }

}  // namespace kvkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
