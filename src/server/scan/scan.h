// The kernels of recurrent layers: a causal convolution, Mamba's selective scan and the gated delta
// rule. A call takes all rows of a step, and moves each sequence's state past its rows.
//
// The bits of an output or a state depend only on the sequence's tokens so far: never on how they
// were cut into steps, on other sequences or on the thread count. The order of the floats in a
// state is private to its kernel. Outputs overlap no input and no state. The views own nothing;
// team.h says how threads call a kernel.
#pragma once

#include <cstdint>
#include <span>

#include "lib/attention/paged_kv.h"
#include "lib/team/team.h"

namespace kvkeep::kernels {

// Raise this with any change to the bits of an output or a state, to the order of a state's floats,
// or to the row kernels that only recurrent models use. Only their fingerprint covers it.
inline constexpr int32_t kScanKernelVersion = 1;

// One sequence's rows in a step, and its state in one kernel of one layer.
struct ScanSequence {
  int64_t first_row = 0;
  int64_t tokens = 0;             // At least 1.
  const float* before = nullptr;  // Null stands for zeros. Sequences may share one.
  float* after = nullptr;         // May be `before`, if no other sequence reads that.
};

inline constexpr int64_t kMaxConvolutionWidth = 16;

// outputs[t][c] = sum over k of weights[c][k] * inputs[t - (width - 1) + k][c].
// A state has (width - 1) * channels floats. The views have one head, of `channels` floats.
struct Convolution {
  int64_t channels = 0;
  int64_t width = 0;               // From 1 to kMaxConvolutionWidth.
  const float* weights = nullptr;  // [channel][width]
  std::span<const ScanSequence> sequences;
  HeadsView<const float> inputs;
  HeadsView<float> outputs;
};

void Convolve(const Convolution& convolution, Team& team);

// For each token and head, with step = softplus(dt):
//   state[d][n] = state[d][n] * e^(step * a[n]) + step * x[d] * b[n]
//   outputs[d] = sum over n of state[d][n] * c[n]
// A state has heads * head_dim * state_dim floats.
struct SelectiveScan {
  int64_t heads = 0;
  int64_t head_dim = 0;
  int64_t state_dim = 0;
  int64_t groups = 1;          // Divides `heads`. Neighbouring heads share a group's `b` and `c`.
  const float* a = nullptr;    // [head] in Mamba-2.
  bool a_per_element = false;  // Mamba-1: `a` is [head][state_dim], and `head_dim` must be 1.
  std::span<const ScanSequence> sequences;
  // In `x`, `dt` and `outputs`, a row's heads lie one after another: `head_stride` is not read.
  HeadsView<const float> x;   // [row][head][head_dim]
  HeadsView<const float> dt;  // [row][head]
  HeadsView<const float> b;   // [row][group][state_dim]
  HeadsView<const float> c;   // [row][group][state_dim]
  HeadsView<float> outputs;   // [row][head][head_dim]
};

void Scan(const SelectiveScan& scan, Team& team);

// For each token and head:
//   state[i][j] *= e^gates[i]
//   state[i][j] += keys[i] * beta * (values[j] - sum over i of state[i][j] * keys[i])
//   outputs[j] = sum over i of state[i][j] * queries[i] / sqrt(head_dim)
// A state has heads * head_dim * head_dim floats.
struct DeltaRule {
  int64_t heads = 0;
  int64_t head_dim = 0;
  int64_t key_heads = 0;          // Head h has the queries and keys of head h % key_heads.
  bool gate_per_channel = false;  // Else a head has one gate for all i.
  std::span<const ScanSequence> sequences;
  HeadsView<const float> queries;  // [row][key head][head_dim]
  HeadsView<const float> keys;     // [row][key head][head_dim]
  HeadsView<const float> values;   // [row][head][head_dim]
  HeadsView<const float> gates;    // [row][head][1 or head_dim]
  HeadsView<const float> betas;    // [row][head][1]
  HeadsView<float> outputs;        // [row][head][head_dim]
};

void Scan(const DeltaRule& rule, Team& team);

}  // namespace kvkeep::kernels
