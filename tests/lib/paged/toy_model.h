// A model of a full layer and a sliding one, on a PagedCache. The second layer's keys depend on the
// first's outputs, so a wrong block anywhere in a prefix changes the result.
#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <memory>
#include <numeric>
#include <span>
#include <string>
#include <vector>

#include "kvkeep/calibration.h"
#include "kvkeep/paged_cache.h"

namespace kvkeep::toy {

inline constexpr int64_t kDim = 32;
inline constexpr int64_t kRowBytes = 2 * kBlockAlignmentBytes;  // A 16-bit block of each layer.

inline Layout MakeLayout(KvFormat format = {}) {
  const LayerShape full{.kv_heads = 2, .key_dim = kDim, .value_dim = kDim, .format = format};
  LayerShape sliding = full;
  sliding.span = {AttentionSpan::Kind::kSliding, 40};
  return Layout::Create({full, sliding}).value();
}

inline PagedCacheOptions Options() { return {.model_identity = "toy", .kv_cache_bytes = 1 << 20}; }

inline std::unique_ptr<PagedCache> Open(const PagedCacheOptions& options = Options(),
                                        KvFormat format = {}) {
  return PagedCache::Create(MakeLayout(format), options).value();
}

// Calibrated on made-up rows that lie around `centre`.
inline std::string ConstantsAround(float centre) {
  std::vector<float> rows(2 * kDim * 64);
  for (size_t i = 0; i < rows.size(); ++i) rows[i] = centre + std::sin(0.37F * i);
  const InputTensor input{.data = rows.data(), .rows = 64, .heads = 2, .dim = kDim};
  KvCalibration calibration =
      KvCalibration::Create(MakeLayout({KvType::kInt4, KvType::kInt4}), std::vector<Rope>(2))
          .value();
  for (int32_t layer = 0; layer < 2; ++layer) {
    EXPECT_TRUE(calibration.Add(layer, 0, input, input, input));
  }
  return calibration.Finish();
}

inline std::vector<Token> Count(int32_t tokens, Token first = 0) {
  std::vector<Token> result(tokens);
  std::iota(result.begin(), result.end(), first);
  return result;
}

// The first layer's inputs, [row][2][kDim].
inline std::vector<float> Embed(const PagedStep& step) {
  std::vector<float> hidden;
  for (const StepSequence& sequence : step.sequences()) {
    for (const Token token : sequence.tokens) {
      for (int i = 0; i < 2 * kDim; ++i) hidden.push_back(std::sin(0.37F * token * (i + 1)));
    }
  }
  return hidden;
}

// Runs the layers, and leaves the step open. Returns the outputs of its last row.
inline std::vector<float> RunLayers(PagedStep& step) {
  std::vector<float> hidden = Embed(step);
  for (int32_t layer = 0; layer < 2; ++layer) {
    std::vector<float> outputs(hidden.size());
    const InputTensor input{.data = hidden.data(), .rows = step.rows(), .heads = 2, .dim = kDim};
    EXPECT_TRUE(step.Append(layer, input, input));
    EXPECT_TRUE(step.Attend(
        layer, input, {.data = outputs.data(), .rows = step.rows(), .heads = 2, .dim = kDim}));
    hidden = outputs;
  }
  return {hidden.end() - 2 * kDim, hidden.end()};
}

inline std::vector<float> Forward(PagedCache& cache, const std::vector<StepPart>& parts) {
  PagedStep step = cache.BeginStep(parts).value();
  std::vector<float> outputs = RunLayers(step);
  EXPECT_TRUE(step.Commit());
  return outputs;
}

struct Answer {
  Allocation allocation;
  std::vector<float> outputs;
};

inline Answer Ask(PagedCache& cache, std::span<const Token> prompt,
                  const SequenceOptions& options = {}) {
  Answer answer{cache.Allocate(prompt, options).value()};
  answer.outputs = Forward(cache, {{answer.allocation.id}});
  EXPECT_TRUE(cache.Free(answer.allocation.id));
  return answer;
}

inline std::vector<float> Cold(std::span<const Token> prompt, KvFormat format = {}) {
  return Ask(*Open(Options(), format), prompt).outputs;
}

}  // namespace kvkeep::toy
