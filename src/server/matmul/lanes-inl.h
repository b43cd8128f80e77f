// Walking a row of any length by vectors, and functions of each lane. Compiled once for each
// instruction set. No result depends on the vector width.
#if defined(KVKEEP_KERNELS_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KVKEEP_KERNELS_LANES_INL_H
#undef KVKEEP_KERNELS_LANES_INL_H
#else
#define KVKEEP_KERNELS_LANES_INL_H
#endif

#include "lib/attention/exp2-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvkeep::kernels::HWY_NAMESPACE {

// Lanes of a row from `first` on. Those past its end read as zero.
template <bool kWhole>
struct RowLanes {
  HWY_INLINE Floats Load(const float* row) const {
    return kWhole ? hn::LoadU(kFloats, row + first) : hn::LoadN(kFloats, row + first, count);
  }
  HWY_INLINE void Store(Floats values, float* row) const {
    if (kWhole) return hn::StoreU(values, kFloats, row + first);
    hn::StoreN(values, kFloats, row + first, count);
  }

  int64_t first;
  int64_t count;
};

template <typename Body>
HWY_INLINE void ForEachVector(int64_t size, const Body& body) {
  int64_t first = 0;
  for (; first + kLanes <= size; first += kLanes) body(RowLanes<true>{first, kLanes});
  if (first < size) body(RowLanes<false>{first, size - first});
}

inline constexpr float kHighestPower = 127;  // That Exp2 can take.

// e^x. It stops growing at 2^kHighestPower.
HWY_INLINE Floats Exp(Floats x) {
  const Floats power = hn::Mul(x, hn::Set(kFloats, kLog2E));
  const Floats highest = hn::Set(kFloats, kHighestPower);
  return Exp2(hn::IfThenElse(hn::Gt(power, highest), highest, power));
}

// e^-|x|, which cannot overflow.
HWY_INLINE Floats ExpOfMinusAbs(Floats x) {
  return Exp2(hn::Mul(hn::Abs(x), hn::Set(kFloats, -kLog2E)));
}

// Unlike hn::Max, this keeps a NaN on every instruction set.
HWY_INLINE Floats Relu(Floats x) { return hn::IfThenZeroElse(hn::Lt(x, hn::Zero(kFloats)), x); }

// ln(1 + e^x) = max(x, 0) + ln(1 + e^-|x|), and ln(1 + e) = 2 atanh(e / (2 + e)), by its series.
// The sum 1 + e is rounded as in ggml, or the two would differ by much of a tiny result.
HWY_INLINE Floats Softplus(Floats x) {
  const Floats one = hn::Set(kFloats, 1);
  const Floats small = hn::Sub(hn::Add(one, ExpOfMinusAbs(x)), one);
  const Floats z = hn::Div(small, hn::Add(hn::Set(kFloats, 2), small));
  const Floats square = hn::Mul(z, z);
  Floats series = hn::Set(kFloats, 2.0F / 13);
  HWY_UNROLL(6)
  for (int power = 11; power > 0; power -= 2) {
    series = hn::MulAdd(series, square, hn::Set(kFloats, 2 / static_cast<float>(power)));
  }
  return hn::MulAdd(series, z, Relu(x));
}

}  // namespace kvkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
