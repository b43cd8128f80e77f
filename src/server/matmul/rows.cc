#include "server/matmul/rows.h"

#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "server/matmul/rows.cc"
#include <hwy/foreach_target.h>

#include "lib/attention/softmax-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvkeep::kernels::HWY_NAMESPACE {
namespace {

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

void RunAdd(const float* left, const float* right, int64_t size, float* output) {
  ForEachVector(
      size, [&](auto at) HWY_ATTR { at.Store(hn::Add(at.Load(left), at.Load(right)), output); });
}

void RunMultiply(const float* left, const float* right, int64_t size, float* output) {
  ForEachVector(
      size, [&](auto at) HWY_ATTR { at.Store(hn::Mul(at.Load(left), at.Load(right)), output); });
}

void RunSwiGlu(const float* gate, const float* up, int64_t size, float* output) {
  ForEachVector(size, [&](auto at) HWY_ATTR {
    const Floats x = at.Load(gate);
    const Floats decay = Exp2(hn::Mul(hn::Abs(x), hn::Set(kFloats, -kLog2E)));
    const Floats top = hn::IfNegativeThenElse(x, hn::Mul(x, decay), x);
    at.Store(hn::Mul(hn::Div(top, hn::Add(hn::Set(kFloats, 1), decay)), at.Load(up)), output);
  });
}

void RunRmsNorm(const float* input, int64_t size, float epsilon, float* output) {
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
  const float mean = SumOf(squares) / static_cast<float>(size);
  const Floats scale = hn::Set(kFloats, 1 / std::sqrt(mean + epsilon));
  ForEachVector(size, [&](auto at) HWY_ATTR { at.Store(hn::Mul(at.Load(input), scale), output); });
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

}  // namespace
}  // namespace kvkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvkeep::kernels {

HWY_EXPORT(RunAdd);
HWY_EXPORT(RunMultiply);
HWY_EXPORT(RunSwiGlu);
HWY_EXPORT(RunRmsNorm);
HWY_EXPORT(RunRotate);

void AddRows(const float* left, const float* right, int64_t size, float* output) {
  HWY_DYNAMIC_DISPATCH(RunAdd)(left, right, size, output);
}

void MultiplyRows(const float* left, const float* right, int64_t size, float* output) {
  HWY_DYNAMIC_DISPATCH(RunMultiply)(left, right, size, output);
}

void SwiGlu(const float* gate, const float* up, int64_t size, float* output) {
  HWY_DYNAMIC_DISPATCH(RunSwiGlu)(gate, up, size, output);
}

void RmsNorm(const float* input, int64_t size, float epsilon, float* output) {
  HWY_DYNAMIC_DISPATCH(RunRmsNorm)(input, size, epsilon, output);
}

void Rotate(const float* input, const float* cosines, const float* sines, int64_t size,
            bool interleaved, float* output) {
  HWY_DYNAMIC_DISPATCH(RunRotate)(input, cosines, sines, size, interleaved, output);
}

}  // namespace kvkeep::kernels
#endif
