#include <algorithm>
#include <array>
#include <cstdio>
#include <limits>

#include "check.h"
#include "gpu_tensor.h"
#include "reference.h"
#include "test_pool.h"

namespace kvkeep::cuda {
namespace {

using kernels::KvSide;

constexpr int32_t kLayer = 1;  // Which is not at the start of a block.

struct Case {
  std::string name;
  PoolShape shape;
  int32_t group = 1;
  int32_t tokens = 277;  // Of the longer of two sequences.
  ElementType type = ElementType::kFloat32;
  AttentionSpan span;
  float soft_cap = 0;
  float max_alibi_bias = 0;
  bool sinks = false;
  float magnitude = 1;  // Of keys and values. The queries make up for it.
  std::vector<int32_t> holes;
  bool large = false;
};

// Of what is stored, against what was given. Rounding a Gaussian costs about three quarters of
// this.
double StorageTolerance(KvType type) {
  return std::array{3e-4, 0.035, 0.009, 0.125}[static_cast<int>(type)];
}

// Positions [first, end) of a sequence.
struct Run {
  int32_t first;
  int32_t end;
};

// Two sequences of a case, with their inputs, on pages of their own.
class Batch {
 public:
  explicit Batch(const Case& test)
      : test_(test), pool_(test.shape, 2, test.tokens), lengths_{test.tokens, 37} {
    const PoolShape& shape = test.shape;
    uint32_t seed = 0;
    const auto make = [&](int32_t tokens, int64_t heads, int64_t dim, float deviation) {
      return Upload(RandomFloats(tokens * heads * dim, deviation, ++seed), heads, dim).Read();
    };
    for (const int s : {0, 1}) {
      pages_[s] = pool_.TakePages(lengths_[s]);
      queries[s] = make(lengths_[s], heads(), shape.key_dim, 2 / test.magnitude);
      keys[s] = make(lengths_[s], shape.kv_heads, shape.key_dim, test.magnitude);
      values[s] = make(lengths_[s], shape.kv_heads, shape.value_dim, test.magnitude);
      outputs[s].resize(lengths_[s] * heads() * shape.value_dim);
    }
    if (test.sinks) sinks_ = RandomFloats(heads(), 3, ++seed);
  }

  int64_t heads() const { return int64_t{test_.shape.kv_heads} * test_.group; }
  std::array<Run, 2> Whole() const { return {{{0, lengths_[0]}, {0, lengths_[1]}}}; }

  void Append(const std::array<Run, 2>& runs) {
    const PoolShape& shape = test_.shape;
    const GpuTensor step_keys = Gather(keys, runs, shape.kv_heads, shape.key_dim);
    const GpuTensor step_values = Gather(values, runs, shape.kv_heads, shape.value_dim);
    Require(BeginStep(runs, pages_)
                ->Append(0, pool_.device().layer(kLayer), step_keys.input(), step_values.input()));
    Require(cudaStreamSynchronize(pool_.stream()));
  }

  void Attend(const std::array<Run, 2>& runs) {
    const GpuTensor step_queries = Gather(queries, runs, heads(), test_.shape.key_dim);
    const GpuTensor step_outputs = Gather(outputs, runs, heads(), test_.shape.value_dim);
    Attention attention = MakeAttention();
    attention.queries = step_queries.input();
    attention.outputs = step_outputs.output();
    Require(BeginStep(runs, PagesWithHoles())->Attend(0, attention, sinks_));
    const std::vector<float> results = step_outputs.Read();
    const int64_t width = heads() * test_.shape.value_dim;
    auto next = results.begin();
    for (const int s : {0, 1}) {
      const int64_t count = (runs[s].end - runs[s].first) * width;
      next = std::ranges::copy_n(next, count, outputs[s].begin() + runs[s].first * width).in;
    }
  }

  // Compares every byte of the pages with the host's, and keeps what they stand for.
  void ExpectStored() {
    const kernels::PagedLayer& layer = pool_.host_layer(kLayer);
    for (const int s : {0, 1}) {
      HostPages expected(pages_[s].size(), std::vector<std::byte>(pool_.block_bytes()));
      stored_keys[s] = StoreOnHost(layer, KvSide::kKeys, keys[s], expected);
      stored_values[s] = layer.value_in_key
                             ? stored_keys[s]
                             : StoreOnHost(layer, KvSide::kValues, values[s], expected);
      HostPages actual;
      for (const std::byte* page : pages_[s]) {
        actual.push_back(Download({page, expected[0].size()}, pool_.stream()));
      }
      Expect(actual == expected, "the bytes that the host stores");
    }
  }

  // The worst of any output, or in a large case of any that is sampled.
  double AttentionError() {
    const Attention attention = MakeAttention();
    const auto pages = PagesWithHoles();
    double worst = 0;
    for (const int s : {0, 1}) {
      const ReferenceInputs inputs{queries[s], stored_keys[s], stored_values[s], sinks_, pages[s]};
      for (int64_t i = lengths_[s] * heads() - 1; i >= 0; i -= test_.large ? 101 : 1) {
        const std::vector<double> expected =
            AttendOnHost(attention, inputs, i / heads(), i % heads());
        worst = std::max(
            worst, RelativeError(std::span(outputs[s]).subspan(i * expected.size()), expected));
      }
    }
    return worst;
  }

  // [sequence][position][head][dimension]
  using Floats = std::array<std::vector<float>, 2>;
  Floats queries, keys, values, outputs, stored_keys, stored_values;

 private:
  using Tables = std::array<std::vector<std::byte*>, 2>;

  GpuTensor Upload(std::span<const float> floats, int64_t heads, int64_t dim) const {
    return {floats, test_.type, heads, dim, pool_.stream()};
  }

  GpuTensor Gather(const Floats& all, const std::array<Run, 2>& runs, int64_t heads,
                   int64_t dim) const {
    std::vector<float> rows;
    for (const int s : {0, 1}) {
      rows.insert(rows.end(), all[s].begin() + runs[s].first * heads * dim,
                  all[s].begin() + runs[s].end * heads * dim);
    }
    return Upload(rows, heads, dim);
  }

  std::unique_ptr<Step> BeginStep(const std::array<Run, 2>& runs, const Tables& pages) {
    const int32_t tokens = runs[0].end - runs[0].first;
    return pool_.BeginStep({{pages[0], runs[0].first, tokens, 0},
                            {pages[1], runs[1].first, runs[1].end - runs[1].first, tokens}});
  }

  Tables PagesWithHoles() const {
    Tables pages = pages_;
    for (const int32_t hole : test_.holes) pages[0][hole] = nullptr;
    return pages;
  }

  Attention MakeAttention() {
    return {.layer = pool_.device().layer(kLayer),
            .span = test_.span,
            .scale = 1 / std::sqrt(static_cast<float>(test_.shape.key_dim)),
            .soft_cap = test_.soft_cap,
            .max_alibi_bias = test_.max_alibi_bias,
            .queries = {.heads = heads()}};
  }

  const Case& test_;
  TestPool pool_;
  std::array<int32_t, 2> lengths_;
  Tables pages_;
  std::vector<float> sinks_;
};

void CheckCase(const Case& test) {
  Batch whole(test);
  whole.Append(whole.Whole());
  whole.Attend(whole.Whole());
  whole.ExpectStored();
  Expect(RelativeError(whole.stored_keys[0], whole.keys[0]) <
             StorageTolerance(test.shape.format.keys) * (test.shape.calibrated ? 1.3 : 1),
         "keys near those given");
  Expect(test.shape.value_in_key ||
             RelativeError(whole.stored_values[0], whole.values[0]) <
                 StorageTolerance(test.shape.format.values) * (test.shape.calibrated ? 1.3 : 1),
         "values near those given");
  const double error = whole.AttentionError();
  std::printf("%.1e ", error);
  Expect(error < (test.type == ElementType::kBFloat16 ? 5e-3 : 3e-3), "float64's outputs");

  // The same in steps that mix prefill, decode and short runs, where later tokens are not yet
  // there.
  Batch stepwise(test);
  stepwise.outputs[0] = whole.outputs[0];
  std::array<Run, 2> runs{{{0, test.tokens - 40}, {0, 1}}};
  std::fill(stepwise.outputs[0].begin() + runs[0].end * whole.heads() * test.shape.value_dim,
            stepwise.outputs[0].end(), 0);
  stepwise.Append(runs);
  runs[1] = {0, 0};
  for (const auto& [first, second] : {std::pair{15, 1}, {8, 18}, {1, 3}, {15, 14}, {1, 1}}) {
    runs = {{{runs[0].end, runs[0].end + first}, {runs[1].end, runs[1].end + second}}};
    stepwise.Append(runs);
    stepwise.Attend(runs);
  }
  stepwise.ExpectStored();
  Expect(stepwise.outputs == whole.outputs, "the same bits in any chunking");
}

void WhatIsStoredIsFinite() {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  for (const KvType type : {KvType::kF16, KvType::kFp8, KvType::kInt8, KvType::kInt4}) {
    const Case test{.shape = {.format = {type, type}}, .tokens = 40};
    Batch batch(test);
    const std::array strange = {kInfinity, -kInfinity, kInfinity * 0, 1e30F, 1e-42F, -0.0F};
    for (std::vector<float>* floats : {&batch.keys[0], &batch.values[0]}) {
      for (size_t i = 0; i < floats->size(); i += 23) (*floats)[i] = strange[i % strange.size()];
      std::fill_n(floats->end() - 32, 32, 0);
    }
    batch.Append(batch.Whole());
    batch.Attend(batch.Whole());
    batch.ExpectStored();
    Expect(std::ranges::all_of(batch.outputs[0], [](float x) { return std::isfinite(x); }),
           "finite outputs");
  }
}

std::vector<Case> Cases() {
  using enum KvType;
  using enum ElementType;
  using Kind = AttentionSpan::Kind;
  return {
      {.name = "f16, over three segments", .shape = {.kv_heads = 2}, .tokens = 533},
      {.name = "f16, heads of 128 in groups of 3",
       .shape = {.key_dim = 128, .block_tokens = 32},
       .group = 3,
       .type = kFloat16},
      {.name = "fp8, a window, sinks",
       .shape = {.kv_heads = 2, .key_dim = 64, .format = {kFp8, kFp8}, .calibrated = true},
       .group = 3,
       .type = kBFloat16,
       .span = {Kind::kSliding, 21},
       .sinks = true},
      {.name = "int8, ALiBi, holes",
       .shape = {.kv_heads = 3, .key_dim = 48, .format = {kInt8, kInt8}},
       .max_alibi_bias = 8,
       .holes = {1, 2, 9}},
      {.name = "int4, chunks, a soft cap",
       .shape = {.kv_heads = 2, .key_dim = 80, .format = {kInt4, kInt4}, .calibrated = true},
       .group = 2,
       .span = {Kind::kChunked, 100},
       .soft_cap = 3},
      {.name = "f16/int4, values in two slices",
       .shape = {.key_dim = 16, .value_dim = 144, .format = {kF16, kInt4}, .calibrated = true}},
      {.name = "int8/f16, values in two slices",
       .shape = {.key_dim = 192, .value_dim = 256, .format = {kInt8, kF16}, .block_tokens = 64},
       .tokens = 90},
      {.name = "MLA, f16, in a group of 20",
       .shape = {.key_dim = 48, .value_dim = 32, .value_in_key = true},
       .group = 20,
       .tokens = 45},
      {.name = "MLA, int4, heads of 576",
       .shape = {1, 576, 512, true, {kInt4, kInt4}, 16, true},
       .tokens = 45},
      {.name = "tiny keys and values", .shape = {.format = {kFp8, kInt8}}, .magnitude = 1e-4},
      {.name = "huge keys and values", .shape = {.format = {kInt8, kFp8}}, .magnitude = 8e3},
      {.name = "Llama-3-8B's shape, f16",
       .shape = {.kv_heads = 8, .key_dim = 128},
       .group = 4,
       .tokens = 4117,
       .type = kBFloat16,
       .large = true},
      {.name = "Llama-3-8B's shape, int8/int4",
       .shape = {.kv_heads = 8, .key_dim = 128, .format = {kInt8, kInt4}, .calibrated = true},
       .group = 4,
       .tokens = 4117,
       .large = true},
      {.name = "a long context", .shape = {.key_dim = 64}, .tokens = 100'003, .large = true},
  };
}

}  // namespace

std::vector<Check> KernelChecks() {
  std::vector<Check> checks = {{"what is stored is finite", WhatIsStoredIsFinite}};
  for (const Case& test : Cases()) {
    checks.push_back({"append and attend: " + test.name, [test] { CheckCase(test); }, test.large});
  }
  return checks;
}

}  // namespace kvkeep::cuda
