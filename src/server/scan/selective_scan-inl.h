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

// A task reads one line of each row, and the rows are too far apart for the CPU to follow.
HWY_INLINE void PrefetchNextChunk(const StateChunk& chunk, const float* now, int64_t row_stride) {
  if (chunk.tokens == kChunkTokens) __builtin_prefetch(now + kChunkTokens * row_stride, 0, 2);
}

// Mamba-2: a token has one step and one decay for the whole head.
class HeadDecay {
 public:
  // Two vectors side by side, where a panel has them, share the loads of `b` and `c`.
  static constexpr int kColumns = std::min(kVectors, 2);
  static constexpr int kRows = kRegisters / 2 / kColumns;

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
  template <int kCount>
  HWY_INLINE void GetDecays(int64_t token, int64_t /*lane*/, Floats* decays) const {
    HWY_UNROLL(16)
    for (int row = 0; row < kCount; ++row) decays[row] = hn::Set(kFloats, decays_[token]);
  }

 private:
  HWY_ALIGN float steps_[kChunkTokens] = {};
  HWY_ALIGN float decays_[kChunkTokens];
};

// Mamba-1: each channel has its own step, and each element its own decay.
class ElementDecay {
 public:
  static constexpr int kColumns = 1;
  static constexpr int kRows = kSideBySide;

  HWY_INLINE ElementDecay(const SelectiveScan& scan, const StateChunk& chunk)
      : scan_(scan), chunk_(chunk) {}

  HWY_INLINE void BeginPanel(int64_t channel, int64_t width) {
    a_ = scan_.a + channel * scan_.state_dim;
    width_ = width;
    for (int64_t t = 0; t < chunk_.tokens; ++t) {
      const float* dt = scan_.dt.at(chunk_.first_row + t, 0) + channel;
      PrefetchNextChunk(chunk_, dt, scan_.dt.row_stride);
      for (int64_t lane = 0; lane < width; lane += kLanes) {
        hn::Store(Softplus(LoadUpTo(dt + lane, width - lane)), kFloats, &steps_[t][lane]);
      }
    }
  }
  HWY_INLINE void BeginRows(int64_t first, int rows) {
    const float* from = a_ + first;
    for (int64_t lane = 0; lane < width_; ++lane, from += scan_.state_dim) {
      HWY_UNROLL(8)
      for (int row = 0; row < rows; ++row) rates_[row][lane] = from[row];
    }
  }
  HWY_INLINE Floats Step(int64_t token, int64_t lane) const {
    return hn::Load(kFloats, &steps_[token][lane]);
  }
  template <int kCount>
  HWY_INLINE void GetDecays(int64_t token, int64_t lane, Floats* decays) const {
    const Floats step = hn::Mul(Step(token, lane), hn::Set(kFloats, kLog2E));
    HWY_UNROLL(8)
    for (int row = 0; row < kCount; ++row) {
      const Floats power = hn::Mul(step, hn::Load(kFloats, &rates_[row][lane]));
      decays[row] = hn::Min(power, hn::Set(kFloats, kHighestPower));
    }
    Exp2InPlace<kCount>(decays);
  }

 private:
  HWY_ALIGN float steps_[kChunkTokens][kTileWidth];
  HWY_ALIGN float rates_[kRows][kTileWidth] = {};
  const SelectiveScan& scan_;
  const StateChunk& chunk_;
  const float* a_ = nullptr;
  int64_t width_ = 0;
};

// Takes rows [first, first + kRows) of a panel through the chunk, kColumns vectors at a time.
// `width` is the panel's.
template <int kRows, int kColumns, typename Decay>
HWY_INLINE void ScanRows(const StatePanel& panel, int64_t width, int64_t first, Decay& decay,
                         ScanOperands& operands) {
  decay.BeginRows(first, kRows);
  const float* before = panel.before + first * width;
  float* after = panel.after + first * width;
  PrefetchBytes<sizeof(float) * kRows * kTileWidth>(before + kStatePrefetch);
  const int64_t tokens = operands.tokens;
  const int64_t b_stride = operands.b.row_stride;
  const int64_t c_stride = operands.c.row_stride;
  HWY_UNROLL(1)
  for (int64_t lane = 0; lane < width; lane += int64_t{kColumns} * kLanes) {
    const int64_t lanes = width == kTileWidth ? kLanes : width - lane;
    const auto place = [&](int64_t i) {
      return i / kColumns * width + i % kColumns * kLanes + lane;
    };
    Floats state[kRows * kColumns];
    HWY_UNROLL(16)
    for (int i = 0; i < kRows * kColumns; ++i) state[i] = LoadUpTo(before + place(i), lanes);
    const float* b = operands.b.data + first;
    const float* c = operands.c.data + first;
    HWY_UNROLL(1)
    for (int64_t t = 0; t < tokens; ++t, b += b_stride, c += c_stride) {
      Floats decays[kRows];
      decay.template GetDecays<kRows>(t, lane, decays);
      Floats inputs[kColumns];
      Floats sums[kColumns];
      HWY_UNROLL(2)
      for (int64_t v = 0; v < kColumns; ++v) {
        inputs[v] = hn::Load(kFloats, &operands.inputs[t][lane + v * kLanes]);
        sums[v] = hn::Load(kFloats, &operands.sums[t][lane + v * kLanes]);
      }
      HWY_UNROLL(16)
      for (int i = 0; i < kRows * kColumns; ++i) {
        const int row = i / kColumns;
        const Floats added = hn::Mul(inputs[i % kColumns], hn::Set(kFloats, b[row]));
        state[i] = hn::MulAdd(state[i], decays[row], added);
        sums[i % kColumns] = hn::MulAdd(state[i], hn::Set(kFloats, c[row]), sums[i % kColumns]);
      }
      HWY_UNROLL(2)
      for (int64_t v = 0; v < kColumns; ++v) {
        hn::Store(sums[v], kFloats, &operands.sums[t][lane + v * kLanes]);
      }
    }
    HWY_UNROLL(16)
    for (int i = 0; i < kRows * kColumns; ++i) StoreUpTo(state[i], after + place(i), lanes);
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
      PrefetchNextChunk(chunk, x, scan.x.row_stride);
      for (int64_t lane = 0; lane < panel.width; lane += kLanes) {
        const Floats input = hn::Mul(LoadUpTo(x + lane, panel.width - lane), decay.Step(t, lane));
        hn::Store(input, kFloats, &operands.inputs[t][lane]);
        hn::Store(hn::Zero(kFloats), kFloats, &operands.sums[t][lane]);
      }
    }
    int64_t row = 0;
    for (; panel.width == kTileWidth && row + Decay::kRows <= shape.depth; row += Decay::kRows) {
      ScanRows<Decay::kRows, Decay::kColumns>(panel, kTileWidth, row, decay, operands);
    }
    for (; row < shape.depth; ++row) ScanRows<1, 1>(panel, panel.width, row, decay, operands);
    for (int64_t t = 0; t < chunk.tokens; ++t) {
      float* output = scan.outputs.at(chunk.first_row + t, 0) + channel;
      PrefetchNextChunk(chunk, output, scan.outputs.row_stride);
      for (int64_t lane = 0; lane < panel.width; lane += kLanes) {
        StoreUpTo(hn::Load(kFloats, &operands.sums[t][lane]), output + lane, panel.width - lane);
      }
    }
  });
}

inline void RunSelectiveScan(const SelectiveScan& scan, Team& team) {
  // Mamba-1's heads have one channel each, so a group of them takes the place of a head.
  const StateShape shape = scan.a_per_element
                               ? StateShape{scan.groups, scan.heads / scan.groups, scan.state_dim}
                               : StateShape{scan.heads, scan.head_dim, scan.state_dim};
  const auto advance = scan.a_per_element ? ScanChunk<ElementDecay> : ScanChunk<HeadDecay>;
  ForEachStateChunk(scan.sequences, shape, team,
                    [&](const StateChunk& chunk) { advance(scan, shape, chunk); });
}

}  // namespace kvkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
