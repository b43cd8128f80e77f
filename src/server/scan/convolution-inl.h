// The causal convolution. Compiled once for each instruction set. A state is the latest inputs,
// [width - 1][channel], the oldest first.
#if defined(KVKEEP_KERNELS_CONVOLUTION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KVKEEP_KERNELS_CONVOLUTION_INL_H
#undef KVKEEP_KERNELS_CONVOLUTION_INL_H
#else
#define KVKEEP_KERNELS_CONVOLUTION_INL_H
#endif

#include <algorithm>
#include <cstring>

#include "server/matmul/lanes-inl.h"
#include "server/scan/scan.h"

HWY_BEFORE_NAMESPACE();
namespace kvkeep::kernels::HWY_NAMESPACE {

inline constexpr int64_t kConvolvedAtOnce = 256;

// Channels [first, first + size) of every row.
inline void ConvolveChannels(const Convolution& convolution, int64_t first, int64_t size) {
  static constexpr float kZeros[kConvolvedAtOnce] = {};
  const int64_t width = convolution.width;
  HWY_ALIGN float taps[kMaxConvolutionWidth][kConvolvedAtOnce];
  for (int64_t k = 0; k < width; ++k) {
    const float* weights = convolution.weights + first * width + k;
    for (int64_t c = 0; c < size; ++c) taps[k][c] = weights[c * width];
  }
  for (const ScanSequence& sequence : convolution.sequences) {
    // Counts through the state's rows, and then the step's.
    const auto history = [&](int64_t index) -> const float* {
      const int64_t token = index - (width - 1);
      if (token >= 0) return convolution.inputs.at(sequence.first_row + token, 0) + first;
      if (sequence.before == nullptr) return kZeros;
      return sequence.before + index * convolution.channels + first;
    };
    for (int64_t token = 0; token < sequence.tokens; ++token) {
      const float* rows[kMaxConvolutionWidth];
      for (int64_t k = 0; k < width; ++k) rows[k] = history(token + k);
      float* output = convolution.outputs.at(sequence.first_row + token, 0) + first;
      ForEachVector(size, [&](auto at) HWY_ATTR {
        Floats sum = hn::Zero(kFloats);
        for (int64_t k = 0; k < width; ++k)
          sum = hn::MulAdd(at.Load(rows[k]), at.Load(taps[k]), sum);
        at.Store(sum, output);
      });
    }
    // In place, each row is read before it is overwritten.
    for (int64_t k = 0; k < width - 1; ++k) {
      std::memcpy(sequence.after + k * convolution.channels + first, history(sequence.tokens + k),
                  size * sizeof(float));
    }
  }
}

inline void RunConvolution(const Convolution& convolution, Team& team) {
  team.ForEachRange(
      (convolution.channels + kTileWidth - 1) / kTileWidth, kConvolvedAtOnce / kTileWidth,
      [&](int64_t first_tile, int64_t end_tile) HWY_ATTR {
        const int64_t end = std::min(end_tile * kTileWidth, convolution.channels);
        for (int64_t first = first_tile * kTileWidth; first < end; first += kConvolvedAtOnce) {
          ConvolveChannels(convolution, first, std::min(kConvolvedAtOnce, end - first));
        }
      });
}

}  // namespace kvkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
