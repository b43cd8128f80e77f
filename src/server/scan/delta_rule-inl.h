// The gated delta rule. Compiled once for each instruction set. A panel is 16 of the values'
// channels, by all of the keys'. A token needs a sum over the whole panel before it can change any
// of it, so each pass finishes one token and starts the next. Sums are two chains, of the even and
// of the odd rows.
#if defined(KVKEEP_KERNELS_DELTA_RULE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KVKEEP_KERNELS_DELTA_RULE_INL_H
#undef KVKEEP_KERNELS_DELTA_RULE_INL_H
#else
#define KVKEEP_KERNELS_DELTA_RULE_INL_H
#endif

#include <cmath>

#include "server/scan/state_panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace kvkeep::kernels::HWY_NAMESPACE {

// Takes one panel through the tokens of a chunk. Unless `kWhole`, the panel is narrow, and each of
// its vectors goes through them by itself.
template <bool kWhole>
class DeltaPanel {
 public:
  HWY_INLINE DeltaPanel(const DeltaRule& rule, int64_t head, const StatePanel& panel, int64_t lane)
      : rule_(rule),
        head_(head),
        key_head_(head % rule.key_heads),
        channel_(panel.first_channel + lane),
        stride_(panel.width),
        lanes_(panel.width - lane),
        before_(panel.before + lane),
        state_(panel.after + lane) {}

  HWY_INLINE void Advance(const StateChunk& chunk) {
    Pass<false, true>(before_, chunk.first_row);
    const int64_t end = chunk.first_row + chunk.tokens;
    for (int64_t row = chunk.first_row + 1; row < end; ++row) {
      PrefetchOperands(row + 2);
      Pass<true, true>(state_, row);
    }
    Pass<true, false>(state_, end);
  }

 private:
  static constexpr int kCount = kWhole ? kVectors : 1;
  static constexpr int64_t kRowsAtOnce = 64;

  struct Sums {
    Floats outputs[kCount];
    Floats recalled[kCount];  // What the state holds for the key.
  };

  HWY_INLINE Floats Load(const float* from, int64_t v) const {
    return LoadUpTo(from + v * kLanes, kWhole ? kLanes : lanes_);
  }
  HWY_INLINE void Store(Floats values, float* to, int64_t v) const {
    StoreUpTo(values, to + v * kLanes, kWhole ? kLanes : lanes_);
  }

  // The rows are too far apart for the CPU to follow.
  HWY_INLINE void PrefetchOperands(int64_t row) const {
    hwy::Prefetch(rule_.values.at(row, head_) + channel_);
    hwy::Prefetch(rule_.outputs.at(row, head_) + channel_);
    for (int64_t i = 0; i < rule_.head_dim; i += kTileWidth) {
      hwy::Prefetch(rule_.keys.at(row, key_head_) + i);
      hwy::Prefetch(rule_.queries.at(row, key_head_) + i);
    }
  }

  // If `kFinishes`, adds the change of the token before `row` and writes its output. If `kStarts`,
  // decays the state for the token at `row` and finds its change.
  template <bool kFinishes, bool kStarts>
  HWY_INLINE void Pass(const float* from, int64_t row) {
    const int64_t depth = rule_.head_dim;
    const int64_t stride = kWhole ? kTileWidth : stride_;
    const float* old_key = kFinishes ? rule_.keys.at(row - 1, key_head_) : nullptr;
    const float* query = kFinishes ? rule_.queries.at(row - 1, key_head_) : nullptr;
    const float* key = kStarts ? rule_.keys.at(row, key_head_) : nullptr;
    const float* gates = kStarts ? rule_.gates.at(row, head_) : nullptr;
    float* to = state_;
    HWY_ALIGN float decays[kRowsAtOnce];
    const float* decay = decays;
    if (kStarts && !rule_.gate_per_channel) {
      const Floats all = Exp(hn::Set(kFloats, gates[0]));
      for (int64_t i = 0; i < kRowsAtOnce; i += kLanes) hn::Store(all, kFloats, decays + i);
    }
    // Half of the next panel in the first pass and half in the last, so that memory never rests.
    const float* ahead = before_ + (kStarts ? depth : depth + depth / 2) * stride;

    const auto visit = [&](int64_t i, Sums& sums) HWY_ATTR {
      // Loaded once, though for all that the compiler knows a store could change them.
      const Floats old_key_i = hn::Set(kFloats, kFinishes ? old_key[i] : 0);
      const Floats query_i = hn::Set(kFloats, kFinishes ? query[i] : 0);
      const Floats decay_i = hn::Set(kFloats, kStarts ? *decay++ : 0);
      const Floats key_i = hn::Set(kFloats, kStarts ? key[i] : 0);
      HWY_UNROLL(4)
      for (int v = 0; v < kCount; ++v) {
        Floats state = Load(from + i * stride, v);
        if constexpr (kFinishes) {
          state = hn::MulAdd(change_[v], old_key_i, state);
          sums.outputs[v] = hn::MulAdd(state, query_i, sums.outputs[v]);
        }
        if constexpr (kStarts) {
          state = hn::Mul(state, decay_i);
          sums.recalled[v] = hn::MulAdd(state, key_i, sums.recalled[v]);
        }
        Store(state, to + i * stride, v);
      }
    };
    Sums even;
    HWY_UNROLL(4)
    for (int v = 0; v < kCount; ++v) even.outputs[v] = even.recalled[v] = hn::Zero(kFloats);
    Sums odd = even;
    for (int64_t first = 0; first < depth; first += kRowsAtOnce) {
      const int64_t end = std::min(first + kRowsAtOnce, depth);
      for (int64_t i = first; kStarts && rule_.gate_per_channel && i < end; i += kLanes) {
        hn::Store(Exp(LoadUpTo(gates + i, end - i)), kFloats, decays + i - first);
      }
      decay = decays;
      int64_t i = first;
      HWY_UNROLL(1)
      for (; i + 2 <= end; i += 2, ahead += stride) {
        if (kFinishes != kStarts) hwy::Prefetch(ahead);
        visit(i, even);
        visit(i + 1, odd);
      }
      if (i < end) visit(i, even);
    }

    HWY_UNROLL(4)
    for (int v = 0; v < kCount; ++v) {
      if constexpr (kFinishes) {
        const Floats scale = hn::Set(kFloats, 1 / std::sqrt(static_cast<float>(depth)));
        Store(hn::Mul(hn::Add(even.outputs[v], odd.outputs[v]), scale),
              rule_.outputs.at(row - 1, head_) + channel_, v);
      }
      if constexpr (kStarts) {
        const Floats error = hn::Sub(Load(rule_.values.at(row, head_) + channel_, v),
                                     hn::Add(even.recalled[v], odd.recalled[v]));
        change_[v] = hn::Mul(error, hn::Set(kFloats, *rule_.betas.at(row, head_)));
      }
    }
  }

  Floats change_[kCount];
  const DeltaRule& rule_;
  int64_t head_;
  int64_t key_head_;
  int64_t channel_;
  int64_t stride_;
  int64_t lanes_;
  const float* before_;
  float* state_;
};

inline void DeltaChunk(const DeltaRule& rule, const StateChunk& chunk) {
  chunk.ForEachPanel([&](const StatePanel& panel) HWY_ATTR {
    if (panel.width == kTileWidth)
      return DeltaPanel<true>(rule, chunk.head, panel, 0).Advance(chunk);
    for (int64_t lane = 0; lane < panel.width; lane += kLanes) {
      DeltaPanel<false>(rule, chunk.head, panel, lane).Advance(chunk);
    }
  });
}

inline void RunDeltaRule(const DeltaRule& rule, Team& team) {
  ForEachStateChunk(rule.sequences, {rule.heads, rule.head_dim, rule.head_dim}, team,
                    [&](const StateChunk& chunk) { DeltaChunk(rule, chunk); });
}

}  // namespace kvkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
