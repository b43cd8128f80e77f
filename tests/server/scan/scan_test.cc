#include "server/scan/scan.h"

#include <gtest/gtest.h>

#include <cmath>
#include <functional>
#include <string>
#include <vector>

#include "lib/attention/support.h"
#include "lib/team/team.h"

namespace kvkeep::kernels {
namespace {

constexpr int64_t kScanTokens = 37;  // More than a chunk.
constexpr float kUntouched = 7;

// One kernel in one shape. All of a token's operands lie in one row of `inputs`, so every view is
// strided.
struct ScanLayer {
  using Kernel = std::function<void(std::span<const ScanSequence>, const float* inputs,
                                    HeadsView<float> outputs, Team&)>;
  // Takes one token, plainly and in doubles.
  using Reference = std::function<void(const float* row, double* state, double* outputs)>;

  std::string name;
  int64_t input_floats;
  int64_t output_floats;
  int64_t state_floats;
  Kernel kernel;
  Reference reference;
};

std::string ShapeName(std::initializer_list<int64_t> sizes) {
  return testing::PrintToString(std::vector(sizes));
}

ScanLayer ConvolutionLayer(int64_t channels, int64_t width) {
  const std::vector<float> weights = RandomFloats(channels * width, 1);
  const int64_t stride = channels + 3;
  return {ShapeName({channels, width}),
          stride,
          channels,
          channels * (width - 1),
          [=](auto sequences, const float* inputs, HeadsView<float> outputs, Team& team) {
            Convolve({channels, width, weights.data(), sequences, {inputs, stride}, outputs}, team);
          },
          [=](const float* row, double* state, double* outputs) {
            for (int64_t c = 0; c < channels; ++c, state += width - 1) {
              for (int64_t k = 0; k < width; ++k) {
                const double input = k < width - 1 ? state[k] : row[c];
                outputs[c] += input * weights[c * width + k];
                if (k > 0) state[k - 1] = input;
              }
            }
          }};
}

// A row is x, dt, b and c. A `head_dim` of 1 makes it Mamba-1.
ScanLayer MambaLayer(int64_t heads, int64_t head_dim, int64_t state_dim, int64_t groups) {
  const bool per_element = head_dim == 1;
  std::vector<float> a = RandomFloats(heads * (per_element ? state_dim : 1), 2);
  for (float& rate : a) rate = -std::abs(rate);
  const int64_t dt = heads * head_dim;
  const int64_t b = dt + heads;
  const int64_t c = b + groups * state_dim;
  const int64_t stride = c + groups * state_dim;
  return {ShapeName({heads, head_dim, state_dim, groups}),
          stride,
          heads * head_dim,
          heads * head_dim * state_dim,
          [=](auto sequences, const float* inputs, HeadsView<float> outputs, Team& team) {
            Scan(SelectiveScan{.heads = heads,
                               .head_dim = head_dim,
                               .state_dim = state_dim,
                               .groups = groups,
                               .a = a.data(),
                               .a_per_element = per_element,
                               .sequences = sequences,
                               .x = {inputs, stride},
                               .dt = {inputs + dt, stride},
                               .b = {inputs + b, stride, state_dim},
                               .c = {inputs + c, stride, state_dim},
                               .outputs = outputs},
                 team);
          },
          [=](const float* row, double* state, double* outputs) {
            for (int64_t d = 0; d < heads * head_dim; ++d, state += state_dim) {
              const int64_t head = d / head_dim;
              const float* group = row + head / (heads / groups) * state_dim;
              const double step = std::log1p(std::exp(double{row[dt + head]}));
              for (int64_t n = 0; n < state_dim; ++n) {
                const double rate = a[per_element ? head * state_dim + n : head];
                state[n] = state[n] * std::exp(step * rate) + step * row[d] * group[b + n];
                outputs[d] += state[n] * group[c + n];
              }
            }
          }};
}

// A row is queries, keys, values, gates and betas.
ScanLayer DeltaLayer(int64_t heads, int64_t dim, int64_t key_heads, bool gate_per_channel) {
  const int64_t gate_dim = gate_per_channel ? dim : 1;
  const int64_t keys = key_heads * dim;
  const int64_t values = 2 * keys;
  const int64_t gates = values + heads * dim;
  const int64_t betas = gates + heads * gate_dim;
  const int64_t stride = betas + heads;
  return {ShapeName({heads, dim, key_heads, gate_dim}),
          stride,
          heads * dim,
          heads * dim * dim,
          [=](auto sequences, const float* inputs, HeadsView<float> outputs, Team& team) {
            outputs.head_stride = dim;
            Scan(DeltaRule{.heads = heads,
                           .head_dim = dim,
                           .key_heads = key_heads,
                           .gate_per_channel = gate_per_channel,
                           .sequences = sequences,
                           .queries = {inputs, stride, dim},
                           .keys = {inputs + keys, stride, dim},
                           .values = {inputs + values, stride, dim},
                           .gates = {inputs + gates, stride, gate_dim},
                           .betas = {inputs + betas, stride, 1},
                           .outputs = outputs},
                 team);
          },
          [=](const float* row, double* state, double* outputs) {
            for (int64_t j = 0; j < heads * dim; ++j, state += dim) {
              const int64_t head = j / dim;
              const float* query = row + head % key_heads * dim;
              const float* key = query + keys;
              double error = row[values + j];
              for (int64_t i = 0; i < dim; ++i) {
                state[i] *= std::exp(double{row[gates + head * gate_dim + i % gate_dim]});
                error -= state[i] * key[i];
              }
              for (int64_t i = 0; i < dim; ++i) {
                state[i] += key[i] * error * row[betas + head];
                outputs[j] += state[i] * query[i] / std::sqrt(dim);
              }
            }
          }};
}

struct ScanResult {
  std::vector<float> outputs;  // Each row has one float to spare.
  std::vector<float> state;    // So has this.
};

ScanResult EmptyResult(const ScanLayer& layer, int64_t rows) {
  return {std::vector(rows * (layer.output_floats + 1), kUntouched),
          std::vector(layer.state_floats + 1, kUntouched)};
}

void RunStep(const ScanLayer& layer, const std::vector<ScanSequence>& sequences,
             const std::vector<float>& inputs, std::vector<float>& outputs, int32_t threads) {
  Team team(threads);
  layer.kernel(sequences, inputs.data(), {outputs.data(), layer.output_floats + 1}, team);
}

// In place, on one thread.
ScanResult RunInChunks(const ScanLayer& layer, const std::vector<float>& inputs, int64_t chunk) {
  ScanResult result = EmptyResult(layer, kScanTokens);
  float* state = result.state.data();
  for (int64_t row = 0; row < kScanTokens; row += chunk) {
    RunStep(layer, {{row, std::min(chunk, kScanTokens - row), row == 0 ? nullptr : state, state}},
            inputs, result.outputs, 1);
  }
  return result;
}

std::vector<double> PlainOutputs(const ScanLayer& layer, const std::vector<float>& inputs) {
  std::vector<double> state(layer.state_floats);
  std::vector<double> outputs(kScanTokens * (layer.output_floats + 1));
  for (int64_t row = 0; row < kScanTokens; ++row) {
    double* output = &outputs[row * (layer.output_floats + 1)];
    layer.reference(&inputs[row * layer.input_floats], state.data(), output);
    output[layer.output_floats] = kUntouched;
  }
  return outputs;
}

// One step has the first token, and three forks of the state after 4 tokens. Only the first fork
// has the true tokens, and its state must come out as it does alone.
void ExpectTheSameInABatch(const ScanLayer& layer, const std::vector<float>& inputs,
                           const ScanResult& alone) {
  constexpr int64_t kStart = 4;
  std::vector<float> rows = inputs;
  rows.insert(rows.end(), inputs.begin(), inputs.end());
  ScanResult batch = EmptyResult(layer, 2 * kScanTokens);
  std::vector<std::vector<float>> states(4, batch.state);
  RunStep(layer, {{0, kStart, nullptr, states[0].data()}}, rows, batch.outputs, 2);
  const std::vector<float> shared = states[0];
  RunStep(layer,
          {{0, 1, nullptr, states[1].data()},
           {kScanTokens, 1, states[0].data(), states[2].data()},
           {kStart, kScanTokens - kStart, states[0].data(), batch.state.data()},
           {kScanTokens + 1, 9, states[0].data(), states[3].data()}},
          rows, batch.outputs, 3);
  EXPECT_TRUE(SameBits(std::span(batch.outputs).first(alone.outputs.size()), alone.outputs));
  EXPECT_TRUE(SameBits(batch.state, alone.state));
  EXPECT_TRUE(SameBits(states[0], shared));
}

// Inputs are in [-range, range).
void ExpectScans(const std::vector<ScanLayer>& layers, float range, uint32_t hash) {
  ASSERT_EQ(kScanKernelVersion, 1) << "new hashes need a new version";
  std::vector<std::vector<float>> inputs;
  std::vector<std::vector<double>> expected;
  for (const ScanLayer& layer : layers) {
    inputs.push_back(RandomFloats(kScanTokens * layer.input_floats, 3));
    for (float& value : inputs.back()) value *= range;
    expected.push_back(PlainOutputs(layer, inputs.back()));
  }
  ForEachTarget([&] {
    std::vector<float> all;
    for (size_t index = 0; index < layers.size(); ++index) {
      const ScanLayer& layer = layers[index];
      SCOPED_TRACE(layer.name);
      const ScanResult whole = RunInChunks(layer, inputs[index], kScanTokens);
      ASSERT_EQ(whole.state.back(), kUntouched);
      for (size_t i = 0; i < whole.outputs.size(); ++i) {
        const double plain = expected[index][i];
        ASSERT_NEAR(whole.outputs[i], plain, 2e-5 * (1 + std::abs(plain))) << i;
      }
      for (const int64_t chunk : {1, 2, 17}) {
        const ScanResult cut = RunInChunks(layer, inputs[index], chunk);
        EXPECT_TRUE(SameBits(cut.outputs, whole.outputs)) << chunk;
        EXPECT_TRUE(SameBits(cut.state, whole.state)) << chunk;
      }
      ExpectTheSameInABatch(layer, inputs[index], whole);
      all.insert(all.end(), whole.outputs.begin(), whole.outputs.end());
      all.insert(all.end(), whole.state.begin(), whole.state.end());
    }
    if (!TargetFusesMultiplyAdd()) return;
    EXPECT_EQ(HashBits(all), hash);
  });
}

TEST(ScanTest, Convolution) {
  ExpectScans(
      {ConvolutionLayer(5, 1), ConvolutionLayer(16, 2), ConvolutionLayer(300, 3),
       ConvolutionLayer(71, 4), ConvolutionLayer(33, 8), ConvolutionLayer(9, kMaxConvolutionWidth)},
      1, 3736976846);
}

TEST(ScanTest, Mamba1) {
  ExpectScans({MambaLayer(96, 1, 16, 1), MambaLayer(7, 1, 4, 1), MambaLayer(58, 1, 7, 2)}, 1,
              2833064427);
}

TEST(ScanTest, Mamba2) {
  ExpectScans({MambaLayer(4, 16, 32, 2), MambaLayer(2, 91, 19, 1), MambaLayer(6, 3, 4, 3),
               MambaLayer(1, 17, 256, 1)},
              1, 4233398350);
}

TEST(ScanTest, DeltaRule) {
  ExpectScans({DeltaLayer(4, 16, 2, false), DeltaLayer(1, 75, 1, false), DeltaLayer(3, 5, 3, true),
               DeltaLayer(2, 41, 1, true)},
              0.3F, 247087643);
}

// With x, b and c at 1, a first token's output is its step.
TEST(ScanTest, StepsAreRoundedAsGgmlsFromTinyToHuge) {
  const std::vector<float> dt = {-50, -14, -3, -1e-3F, 0, 0.5F, 6, 21, 100, 1e30F};
  const int64_t heads = std::ssize(dt);
  const ScanLayer layer = MambaLayer(heads, 1, 1, 1);
  std::vector<float> inputs(layer.input_floats, 1);
  std::ranges::copy(dt, inputs.begin() + heads);
  ForEachTarget([&] {
    ScanResult result = EmptyResult(layer, 1);
    RunStep(layer, {{0, 1, nullptr, result.state.data()}}, inputs, result.outputs, 1);
    for (int64_t head = 0; head < heads; ++head) {
      const double step = dt[head] > 50 ? dt[head] : std::log(1 + std::exp(dt[head]));
      EXPECT_NEAR(result.outputs[head], step, 5e-6 * step) << dt[head];
    }
  });
}

}  // namespace
}  // namespace kvkeep::kernels
