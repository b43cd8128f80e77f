// Mamba's selective scan. Compiled once for each instruction set. A few rows of a panel stay in
// registers through a chunk's tokens. An output is one chain of multiply-adds over the state's
// depth, in order, however many rows that is.
#if defined(KVKEEP_KERNELS_SELECTIVE_SCAN_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KVKEEP_KERNELS_SELECTIVE_SCAN_INL_H
#undef KVKEEP_KERNELS_SELECTIVE_SCAN_INL_H
#else
#define KVKEEP_KERNELS_SELECTIVE_SCAN_INL_H
#endif

#include "server/scan/state_panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvkeep::kernels::HWY_NAMESPACE {

// In floats. A decoding step reads each state once, from memory.
inline constexpr int64_t kStatePrefetch = 1024;

// One panel's operands for the tokens of a chunk.
struct ScanOperands {
  HWY_ALIGN float inputs[kChunkTokens][kTileWidth];  // step * x
  HWY_ALIGN float sums[kChunkTokens][kTileWidth];
  int64_t tokens;
  HeadsView<const float> b;  // From the chunk's first row and the panel's group on.
  HeadsView<const float> c;
};

// Mamba-2: a token has one step and one decay for the whole head.
class HeadDecay {
 public:
  static constexpr int kRows = kRegisters / 2;

  HWY_INLINE HeadDecay(const SelectiveScan& scan, const StateChunk& chunk) {
    for (int64_t t = 0; t < chunk.tokens; ++t) {
      steps_[t] = scan.dt.at(chunk.first_row + t, 0)[chunk.head];
    }
    for (int64_t t = 0; t < chunk.tokens; t += kLanes) {
      const Floats step = Softplus(hn::Load(kFloats, steps_ + t));
      hn::Store(step, kFloats, steps_ + t);
      hn::Store(Exp(hn::Mul(step, hn::Set(kFloats, scan.a[chunk.head]))), kFloats, decays_ + t);
    }
  }

  HWY_INLINE void BeginPanel(int64_t /*channel*/, int64_t /*width*/) {}
  HWY_INLINE void BeginRows(int64_t /*first*/, int /*rows*/) {}
  HWY_INLINE Floats Step(int64_t token, int64_t /*lane*/) const {
    return hn::Set(kFloats, steps_[token]);
  }
  HWY_INLINE Floats Decay(int64_t token, int /*row*/, int64_t /*lane*/) const {
    return hn::Set(kFloats, decays_[token]);
  }

 private:
  HWY_ALIGN float steps_[kChunkTokens] = {};
  HWY_ALIGN float decays_[kChunkTokens];
};

// Mamba-1: each channel has its own step, and each element its own decay.
class ElementDecay {
 public:
  static constexpr int kRows = 4;

  HWY_INLINE ElementDecay(const SelectiveScan& scan, const StateChunk& chunk)
      : scan_(scan), chunk_(chunk) {}

  HWY_INLINE void BeginPanel(int64_t channel, int64_t width) {
    a_ = scan_.a + channel * scan_.state_dim;
    width_ = width;
    for (int64_t t = 0; t < chunk_.tokens; ++t) {
      const float* dt = scan_.dt.at(chunk_.first_row + t, 0) + channel;
      for (int64_t lane = 0; lane < width; lane += kLanes) {
        hn::Store(Softplus(LoadUpTo(dt + lane, width - lane)), kFloats, &steps_[t][lane]);
      }
    }
  }
  HWY_INLINE void BeginRows(int64_t first, int rows) {
    for (int64_t lane = 0; lane < width_; ++lane) {
      for (int row = 0; row < rows; ++row) {
        rates_[row][lane] = a_[lane * scan_.state_dim + first + row];
      }
    }
  }
  HWY_INLINE Floats Step(int64_t token, int64_t lane) const {
    return hn::Load(kFloats, &steps_[token][lane]);
  }
  HWY_INLINE Floats Decay(int64_t token, int row, int64_t lane) const {
    return Exp(hn::Mul(Step(token, lane), hn::Load(kFloats, &rates_[row][lane])));
  }

 private:
  HWY_ALIGN float steps_[kChunkTokens][kTileWidth];
  HWY_ALIGN float rates_[kRows][kTileWidth] = {};
  const SelectiveScan& scan_;
  const StateChunk& chunk_;
  const float* a_ = nullptr;
  int64_t width_ = 0;
};

// Takes rows [first, first + kRows) of a panel through the chunk. `width` is the panel's.
template <int kRows, typename Decay>
HWY_INLINE void ScanRows(const StatePanel& panel, int64_t width, int64_t first, Decay& decay,
                         ScanOperands& operands) {
  decay.BeginRows(first, kRows);
  const float* before = panel.before + first * width;
  float* after = panel.after + first * width;
  PrefetchBytes<sizeof(float) * kRows * kTileWidth>(before + kStatePrefetch);
  HWY_UNROLL(1)
  for (int64_t lane = 0; lane < width; lane += kLanes) {
    const int64_t lanes = width == kTileWidth ? kLanes : width - lane;
    Floats state[kRows];
    HWY_UNROLL(16)
    for (int row = 0; row < kRows; ++row) state[row] = LoadUpTo(before + row * width + lane, lanes);
    HWY_UNROLL(1)
    for (int64_t t = 0; t < operands.tokens; ++t) {
      const float* b = operands.b.at(t, 0) + first;
      const float* c = operands.c.at(t, 0) + first;
      const Floats input = hn::Load(kFloats, &operands.inputs[t][lane]);
      Floats sum = hn::Load(kFloats, &operands.sums[t][lane]);
      HWY_UNROLL(16)
      for (int row = 0; row < kRows; ++row) {
        const Floats added = hn::Mul(input, hn::Set(kFloats, b[row]));
        state[row] = hn::MulAdd(state[row], decay.Decay(t, row, lane), added);
        sum = hn::MulAdd(state[row], hn::Set(kFloats, c[row]), sum);
      }
      hn::Store(sum, kFloats, &operands.sums[t][lane]);
    }
    HWY_UNROLL(16)
    for (int row = 0; row < kRows; ++row) StoreUpTo(state[row], after + row * width + lane, lanes);
  }
}

template <typename Decay>
void ScanChunk(const SelectiveScan& scan, StateShape shape, const StateChunk& chunk) {
  const int64_t group = chunk.head / (shape.heads / scan.groups);
  Decay decay(scan, chunk);
  ScanOperands operands;
  operands.tokens = chunk.tokens;
  operands.b = {scan.b.at(chunk.first_row, group), scan.b.row_stride};
  operands.c = {scan.c.at(chunk.first_row, group), scan.c.row_stride};
  chunk.ForEachPanel([&](const StatePanel& panel) HWY_ATTR {
    const int64_t channel = chunk.head * shape.channels + panel.first_channel;
    decay.BeginPanel(channel, panel.width);
    for (int64_t t = 0; t < chunk.tokens; ++t) {
      const float* x = scan.x.at(chunk.first_row + t, 0) + channel;
      for (int64_t lane = 0; lane < panel.width; lane += kLanes) {
        const Floats input = hn::Mul(LoadUpTo(x + lane, panel.width - lane), decay.Step(t, lane));
        hn::Store(input, kFloats, &operands.inputs[t][lane]);
        hn::Store(hn::Zero(kFloats), kFloats, &operands.sums[t][lane]);
      }
    }
    int64_t row = 0;
    for (; panel.width == kTileWidth && row + Decay::kRows <= shape.depth; row += Decay::kRows) {
      ScanRows<Decay::kRows>(panel, kTileWidth, row, decay, operands);
    }
    for (; row < shape.depth; ++row) ScanRows<1>(panel, panel.width, row, decay, operands);
    for (int64_t t = 0; t < chunk.tokens; ++t) {
      float* output = scan.outputs.at(chunk.first_row + t, 0) + channel;
      for (int64_t lane = 0; lane < panel.width; lane += kLanes) {
        StoreUpTo(hn::Load(kFloats, &operands.sums[t][lane]), output + lane, panel.width - lane);
      }
    }
  });
}

inline void RunSelectiveScan(const SelectiveScan& scan, Worker worker) {
  // Mamba-1's heads have one channel each, so a group of them takes the place of a head.
  const StateShape shape = scan.a_per_element
                               ? StateShape{scan.groups, scan.heads / scan.groups, scan.state_dim}
                               : StateShape{scan.heads, scan.head_dim, scan.state_dim};
  const auto advance = scan.a_per_element ? ScanChunk<ElementDecay> : ScanChunk<HeadDecay>;
  ForEachStateChunk(scan.sequences, shape, worker,
                    [&](const StateChunk& chunk) { advance(scan, shape, chunk); });
}

}  // namespace kvkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
