#include "server/matmul/self_test.h"

#include <cmath>
#include <vector>

#include "lib/attention/attention.h"
#include "lib/memory/buffer.h"
#include "server/matmul/product.h"
#include "server/matmul/product_plan.h"

namespace kvkeep::kernels {
namespace {

constexpr int32_t kTokens = kBatchTokens + 13;  // Past two segments too, and ragged.
constexpr int32_t kWidth = 64;
constexpr int32_t kBlockTokens = 16;

std::vector<float> Waves(size_t count) {
  std::vector<float> values(count);
  for (size_t i = 0; i < count; ++i) values[i] = std::sin(static_cast<float>(i));
  return values;
}

// `run(first, count, outputs)` computes those tokens' rows of `outputs`.
template <typename Run>
bool Agrees(size_t row_size, const Run& run) {
  std::vector<float> together(kTokens * row_size);
  std::vector<float> alone(kTokens * row_size);
  run(0, kTokens, together.data());
  for (int32_t token = 0; token < kTokens; ++token) run(token, 1, alone.data());
  return together == alone;
}

bool ProductsAgree(WeightFormat format, int64_t columns, Team& team) {
  const WeightShape shape{.format = format, .rows = 40, .columns = columns};
  const int64_t row_bytes = 2 * columns;  // Room for any format but F32.
  // Bytes below 0x40 make finite numbers in every format.
  std::vector<uint8_t> source(shape.rows * row_bytes);
  for (size_t i = 0; i < source.size(); ++i) source[i] = i * 37 % 61;
  const Buffer packed(PackedBytes(shape));
  const PackedWeights weights = PackWeights(shape, source.data(), row_bytes, packed.bytes().data());
  const Buffer scratch(ProductScratchBytes(columns, 1));
  const std::vector<float> inputs = Waves(kTokens * columns);
  return Agrees(shape.rows, [&](int64_t first, int64_t count, float* outputs) {
    Multiply({weights,
              count,
              {&inputs[first * columns], columns},
              {outputs + first * shape.rows, shape.rows}},
             scratch.bytes(), team);
  });
}

bool AttentionAgrees(KvFormat format, Team& team) {
  constexpr int32_t kHeads = 3;
  constexpr int64_t kRowSize = int64_t{kHeads} * kWidth;
  constexpr int64_t kBlockBytes = int64_t{kBlockTokens} * kWidth * 2 * sizeof(uint16_t);
  const PagedLayer layer{.block_tokens = kBlockTokens,
                         .kv_heads = 1,
                         .key_dim = kWidth,
                         .value_dim = kWidth,
                         .format = format};
  std::vector<std::byte*> pages(kTokens / kBlockTokens + 1);
  const Buffer blocks(std::ssize(pages) * kBlockBytes);
  for (size_t i = 0; i < pages.size(); ++i) pages[i] = &blocks.bytes()[i * kBlockBytes];

  const std::vector<float> values = Waves(kTokens * kRowSize);
  const HeadsView<const float> view{values.data(), kRowSize, kWidth};
  const PagedSequence whole{.pages = pages, .tokens = kTokens};
  AppendKeys(layer, {&whole, 1}, view, team);
  AppendValues(layer, {&whole, 1}, view, team);
  const Buffer scratch(AttentionScratchBytes(layer, kHeads, kTokens, 1));
  return Agrees(kRowSize, [&](int32_t first, int32_t count, float* outputs) {
    const PagedSequence part{pages, first, count, first};
    Attend({.layer = layer,
            .heads = kHeads,
            .scale = 0.1F,
            .sequences = {&part, 1},
            .queries = view,
            .outputs = {outputs, kRowSize, kWidth}},
           scratch.bytes(), team);
  });
}

}  // namespace

bool BatchesAgreeWithSingleTokens(bool quantised_kv, bool low_bit_weights) {
  using enum WeightFormat;
  Team team(1);
  for (const WeightFormat format : {kQ4_0, kQ5_0, kMxfp4, kQ4_K, kQ5_K, kQ6_K}) {
    if (low_bit_weights && !ProductsAgree(format, 256, team)) return false;
  }
  return ProductsAgree(kQ8_0, kWidth, team) && ProductsAgree(kF16, kWidth, team) &&
         AttentionAgrees({}, team) &&
         (!quantised_kv || (AttentionAgrees({KvType::kInt4, KvType::kFp8}, team) &&
                            AttentionAgrees({KvType::kInt8, KvType::kInt4}, team)));
}

}  // namespace kvkeep::kernels
