#include "lib/attention/attention.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "lib/attention/attention_plan.h"
#include "lib/attention/paged_model.h"
#include "lib/attention/support.h"
#include "lib/memory/buffer.h"
#include "lib/team/team.h"

namespace kvkeep::kernels {
namespace {

using Kind = AttentionSpan::Kind;

constexpr LayerOptions kEverything{.name = "Everything",
                                   .heads = 6,
                                   .span = {Kind::kSliding, 300},
                                   .soft_cap = 5,
                                   .max_alibi_bias = 8,
                                   .sinks = true};

constexpr KvFormat kFp8{KvType::kFp8, KvType::kFp8};
constexpr KvFormat kInt8{KvType::kInt8, KvType::kInt8};
constexpr KvFormat kInt4{KvType::kInt4, KvType::kInt4};

constexpr LayerOptions kEverythingQuantised = [] {
  LayerOptions layer = kEverything;
  layer.name = "EverythingQuantised";
  layer.format = {KvType::kInt4, KvType::kFp8};
  layer.rope = true;
  return layer;
}();

constexpr LayerOptions kLayers[] = {
    {.name = "MultiHead", .heads = 2, .key_dim = 80},
    {.name = "Grouped", .heads = 9, .kv_heads = 3, .key_dim = 64},
    {.name = "MultiQuery", .heads = 53, .kv_heads = 1, .key_dim = 16},
    {.name = "Head128", .heads = 2, .kv_heads = 1, .key_dim = 128},
    {.name = "Head256", .heads = 1, .kv_heads = 1, .key_dim = 256},
    {.name = "Head192Chunked",
     .heads = 5,
     .kv_heads = 1,
     .key_dim = 192,
     .span = {Kind::kChunked, 100}},
    {.name = "Head64Sliding",
     .heads = 4,
     .kv_heads = 1,
     .key_dim = 64,
     .span = {Kind::kSliding, 270}},
    {.name = "UnequalDims", .key_dim = 96, .value_dim = 48},
    {.name = "OddDims", .key_dim = 21, .value_dim = 7},
    {.name = "Latent",
     .heads = 2,
     .kv_heads = 1,
     .key_dim = 576,
     .value_dim = 512,
     .value_in_key = true},
    {.name = "ShortWindow", .span = {Kind::kSliding, 3}},
    {.name = "LongWindow", .span = {Kind::kSliding, 270}},
    {.name = "Chunked", .span = {Kind::kChunked, 100}},
    {.name = "SoftCap", .soft_cap = 2},
    {.name = "Alibi", .heads = 6, .max_alibi_bias = 8},
    {.name = "Sinks", .sinks = true},
    {.name = "Sharp", .sharpness = 300},
    kEverything,
    {.name = "Int8", .heads = 9, .kv_heads = 3, .key_dim = 64, .format = kInt8, .rope = true},
    {.name = "Int4", .heads = 14, .kv_heads = 1, .key_dim = 80, .format = kInt4, .rope = true},
    {.name = "Fp8Uncalibrated",
     .key_dim = 96,
     .value_dim = 48,
     .format = kFp8,
     .calibrated = false},
    {.name = "ExactKeys", .format = {KvType::kF16, KvType::kInt4}},
    {.name = "ExactValues", .format = {KvType::kInt4, KvType::kF16}, .rope = true},
    {.name = "LatentInt4",
     .heads = 2,
     .kv_heads = 1,
     .key_dim = 144,
     .value_dim = 128,
     .value_in_key = true,
     .format = kInt4,
     .rope = true},
    kEverythingQuantised,
};

// Decodes and chunks on both sides of the edges of tiles and segments.
const std::vector<Chunk> kMixedStep = {{0, 1},    {0, 19},  {255, 1}, {256, 1},
                                       {249, 17}, {497, 7}, {530, 1}, {512, 2}};

std::vector<double> Reference(const PagedModel& model, const std::vector<Chunk>& chunks) {
  std::vector<double> expected;
  for (const auto [first, tokens] : chunks) {
    for (int32_t position = first; position < first + tokens; ++position) {
      const std::vector<double> row = model.Reference(position);
      expected.insert(expected.end(), row.begin(), row.end());
    }
  }
  return expected;
}

void ExpectNear(const std::vector<float>& outputs, const std::vector<double>& expected,
                double error) {
  ASSERT_EQ(outputs.size(), expected.size());
  for (size_t i = 0; i < outputs.size(); ++i) ASSERT_NEAR(outputs[i], expected[i], error) << i;
}

// Values are about 1, and a score's error grows with the sharpness and the head's size.
void ExpectReference(const PagedModel& model, const std::vector<Chunk>& chunks) {
  const std::vector<double> expected = Reference(model.AsStored(), chunks);
  const double error = 1e-3 + 2e-6 * model.layer.sharpness * model.layer.key_dim;
  ForEachTarget([&] { ExpectNear(model.Run(chunks, {.threads = 2}), expected, error); });
}

void ExpectReference(const LayerOptions& layer, const std::vector<Chunk>& chunks) {
  ExpectReference(PagedModel(layer), chunks);
}

// Of the outputs at the end of a sequence, against keys and values that were never rounded.
double RelativeError(const LayerOptions& layer) {
  const PagedModel model(layer);
  const std::vector<Chunk> last = {{layer.tokens - 8, 8}};
  const std::vector<double> expected = Reference(model, last);
  const std::vector<float> outputs = model.Run(last);
  double error = 0;
  double spread = 0;
  for (size_t i = 0; i < outputs.size(); ++i) {
    error += std::pow(outputs[i] - expected[i], 2);
    spread += std::pow(expected[i] - expected[i % (expected.size() / 8)], 2);
  }
  return std::sqrt(error / spread);
}

class AttentionTest : public testing::TestWithParam<LayerOptions> {};

TEST_P(AttentionTest, MatchesTheReference) { ExpectReference(GetParam(), kMixedStep); }

TEST_P(AttentionTest, BitsDoNotDependOnChunksBatchBlocksOrThreads) {
  const PagedModel model(GetParam());
  const int64_t row_floats = int64_t{model.layer.heads} * model.layer.value_dim;
  ForEachTarget([&] {
    const std::vector<float> whole = model.Run({{0, model.layer.tokens}});
    const auto expect_same = [&](const std::vector<Chunk>& chunks, RunOptions run) {
      // The first block's size decides which tokens are quantised.
      if (model.layer.format.quantised()) run.block_tokens = RunOptions().block_tokens;
      std::vector<float> expected;
      for (const auto [first, tokens] : chunks) {
        expected.insert(expected.end(), whole.begin() + first * row_floats,
                        whole.begin() + (first + tokens) * row_floats);
      }
      EXPECT_TRUE(SameBits(model.Run(chunks, run), expected))
          << chunks.size() << " chunks, " << run.block_tokens << "-token blocks";
    };
    expect_same(kMixedStep, {.block_tokens = 32, .threads = 3});
    expect_same({{530, 1}}, {.block_tokens = 256, .threads = 2});
    expect_same({{200, 97}}, {.block_tokens = 64, .threads = 5});
  });
}

INSTANTIATE_TEST_SUITE_P(, AttentionTest, testing::ValuesIn(kLayers),
                         [](const auto& info) { return info.param.name; });

// A new hash needs a new kKernelVersion.
TEST(Attention, EveryFusedInstructionSetGivesTheRecordedBits) {
  ASSERT_EQ(kKernelVersion, 2);
  const PagedModel model(kEverything);
  ForEachTarget([&] {
    if (!TargetFusesMultiplyAdd()) return;
    EXPECT_EQ(HashBits(model.Run(kMixedStep)), 2606659547U);
  });
}

// A new hash needs a new kKernelVersion, too.
TEST(Attention, QuantisedKvGivesTheRecordedBits) {
  LayerOptions layer = kEverythingQuantised;
  layer.rope = false;  // libm's last bits vary.
  ForEachTarget([&] {
    if (!TargetFusesMultiplyAdd()) return;
    EXPECT_EQ(HashBits(PagedModel(layer).Run(kMixedStep)), 1868215135U);
    LayerOptions bytes = layer;
    bytes.format = {KvType::kInt8, KvType::kInt4};
    EXPECT_EQ(HashBits(PagedModel(bytes).Run(kMixedStep)), 3148524812U);
  });
}

TEST(Attention, SkipsHolesAndSegmentsOfThem) {
  for (const KvFormat format : {KvFormat(), kInt4}) {
    ExpectReference({.format = format, .hole_first = 16, .hole_end = 512}, {{512, 19}, {530, 1}});
    ExpectReference({.sinks = true, .format = format, .hole_end = 272}, {{272, 1}, {500, 31}});
  }
  // Heads of 64 are read directly.
  ExpectReference({.key_dim = 64, .hole_first = 16, .hole_end = 288}, {{288, 1}, {530, 1}});
  ExpectReference({.key_dim = 64, .hole_first = 32, .hole_end = 80}, {{80, 3}, {530, 1}});
}

TEST(Attention, HugeKeyChannelsDoNotAddToTheError) {
  for (const auto& [format, bound] : {std::pair{kInt8, 0.02}, {kFp8, 0.08}, {kInt4, 0.25}}) {
    SCOPED_TRACE(KvFormatName(format));
    LayerOptions layer{.key_dim = 64, .tokens = 3000, .format = format, .rope = true};
    EXPECT_LT(RelativeError(layer), bound);
    layer.key_offset = 400;
    EXPECT_LT(RelativeError(layer), bound);
    layer.calibrated = false;  // Rotation alone does not do it.
    EXPECT_GT(RelativeError(layer), 3 * bound);
  }
}

TEST(Attention, QuantisedKvIsFiniteWhateverGoesIn) {
  for (const KvFormat format : {kFp8, kInt8, kInt4}) {
    for (const float extreme : {0.0F, 1e-42F, 449.0F, -1e30F, INFINITY, NAN}) {
      PagedModel model({.tokens = 40, .format = format, .calibrated = extreme != 0});
      for (size_t i = 0; i < model.keys.size(); i += extreme == 0 ? 1 : 7) {
        model.keys[i] = model.values[i] = extreme;
      }
      for (const float output : model.Run({{0, 40}})) ASSERT_TRUE(std::isfinite(output)) << extreme;
    }
  }
}

TEST(Attention, StoresOnlyFiniteValues) {
  PagedModel model({.heads = 1, .kv_heads = 1, .key_dim = 5, .tokens = 1});
  model.keys = model.values = {1e9F, -INFINITY, 65520, NAN, 4096};
  ForEachTarget([&] { ExpectNear(model.Run({{0, 1}}), {65504, -65504, 65504, 0, 4096}, 2); });
}

// Equal magnitudes and signs take each integer sum as near to 2^31 as it can come.
TEST(Attention, TheLargestSumsDoNotWrap) {
  for (const int32_t dim : {1, 64, 576}) {
    PagedModel model({.heads = 1, .kv_heads = 1, .key_dim = dim, .sharpness = 0.1F, .tokens = 256});
    std::ranges::fill(model.queries, 1);
    std::ranges::fill(model.keys, 0x1.FFCp0F);
    std::ranges::fill(model.values, -0x1.FFCp-1F);
    std::fill_n(model.keys.begin(), dim, 1);  // Or a wrapped score would be every token's.
    std::fill_n(model.values.begin(), dim, 1);
    ExpectReference(model, {{1, 1}, {255, 1}});
  }
}

// The first token takes nearly all the weight and has next to no value, as in most real heads.
TEST(Attention, TheErrorIsRelativeToWhatTheValuesAdd) {
  for (const float sink_value : {0.0F, 1e-6F}) {
    PagedModel model({.heads = 1, .kv_heads = 1, .key_dim = 16, .sharpness = 4, .tokens = 200});
    std::fill_n(model.queries.end() - 16, 16, 1);
    std::fill_n(model.keys.begin(), 16, 1);
    std::fill_n(model.values.begin(), 16, sink_value);
    const std::vector<double> expected = model.AsStored().Reference(199);
    const double size = std::ranges::max(expected) - std::ranges::min(expected);
    ASSERT_LT(size, 1e-3);
    ForEachTarget([&] { ExpectNear(model.Run({{199, 1}}), expected, 1e-3 * size); });
  }
}

TEST(Attention, QueriesAndKeysMayHaveAnySize) {
  for (const float factor : {0.0F, 1e-6F, 6e4F}) {
    PagedModel model({.tokens = 40});
    for (float& key : model.keys) key *= factor;
    for (float& query : model.queries) query *= factor == 0 ? 0 : 1 / factor;
    ExpectReference(model, {{0, 40}});
  }
}

TEST(Attention, AQueryThatIsNotFiniteGivesNanAndHarmsNoOther) {
  PagedModel model({.heads = 1, .kv_heads = 1, .tokens = 300});
  constexpr int64_t kFirst = int64_t{290} * 32;
  ForEachTarget([&] {
    model.queries[kFirst] = 0;
    const std::vector<float> sound = model.Run({{290, 10}});
    for (const float fault : {INFINITY, NAN}) {
      model.queries[kFirst] = fault;
      const std::vector<float> outputs = model.Run({{290, 10}}, {.threads = 3});
      for (const float output : std::span(outputs).first(32)) EXPECT_TRUE(std::isnan(output));
      EXPECT_TRUE(SameBits(std::span(outputs).subspan(32), std::span(sound).subspan(32)));
    }
  });
}

TEST(Attention, AScoreThatOverflowsGivesNan) {
  PagedModel model({.heads = 1, .kv_heads = 1, .tokens = 300});
  std::fill_n(model.queries.end() - 32, 32, 1e35F);
  ForEachTarget([&] {
    for (const float key : {1.0F, 6e4F}) {
      std::fill_n(model.keys.begin() + int64_t{290} * 32, 32, key);
      for (const float output : model.Run({{299, 1}})) EXPECT_EQ(std::isnan(output), key > 1);
    }
  });
}

// Sequences decode on a tree of pages: a trunk, two limbs, and a twig each, with a few outsiders.
void ExpectSharersToGetTheSameBits(int32_t dim) {
  constexpr int32_t kHeads = 10;
  const int64_t row_floats = int64_t{kHeads} * dim;
  const int64_t block_bytes = int64_t{dim} * 16 * 2 * 4;
  std::vector<hwy::float16_t> pool;
  for (const float x : RandomFloats(400 * block_bytes / 2, 6)) pool.push_back(hwy::F16FromF32(x));
  std::vector<std::vector<std::byte*>> tables(23);
  std::vector<PagedSequence> sequences;
  int32_t rows = 0;
  for (int32_t i = 0; i < std::ssize(tables); ++i) {
    for (int32_t block = 0; block < 60 + i; ++block) {
      const int32_t branch = i % 11 == 5 || block >= 52 ? 3 + i : block >= 20 ? 1 + i % 2 : 0;
      tables[i].push_back(reinterpret_cast<std::byte*>(pool.data()) +
                          (block + 12 * branch) * block_bytes);
    }
    const int32_t tokens = i == 7 ? 3 : 1;
    sequences.push_back({tables[i], i == 9 ? 700 : 945 + 16 * i, tokens, rows});
    rows += tokens;
  }
  const std::vector<float> queries = RandomFloats(rows * row_floats, 7);
  const PagedLayer layer{16, 0, 2, dim, dim};
  const Buffer scratch(AttentionScratchBytes(layer, kHeads, 2000, 5));
  const auto run = [&](std::span<const PagedSequence> step, int32_t threads) {
    std::vector<float> outputs(queries.size());
    const Attention attention{.layer = layer,
                              .heads = kHeads,
                              .sequences = step,
                              .queries = {queries.data(), row_floats, dim},
                              .outputs = {outputs.data(), row_floats, dim}};
    Team team(threads);
    Attend(attention, scratch.bytes(), team);
    return std::pair(outputs, AttentionPlan(attention, scratch.bytes(), 1).tasks());
  };
  std::vector<PagedSequence> grouped = sequences;
  GroupSharers(grouped, 16);
  ForEachTarget([&] {
    const auto [expected, tasks] = run(sequences, 1);
    for (const int32_t threads : {1, 5})
      EXPECT_TRUE(SameBits(run(grouped, threads).first, expected));
    EXPECT_LE(run(grouped, 1).second, tasks / 3);
  });
}

TEST(Attention, SequencesThatShareBlocksGetTheSameBitsInFewerTasks) {
  ExpectSharersToGetTheSameBits(32);
  ExpectSharersToGetTheSameBits(64);  // Each reads its own blocks directly, and shared ones not.
}

TEST(AttentionPlan, SplitsOneLongDecodeAmongAllThreadsButNotABatchOfThem) {
  constexpr int32_t kContext = 64 * kSegmentTokens;
  const std::vector<PagedSequence> sequences(100, {.first_position = kContext - 1, .tokens = 1});
  Attention attention{.layer = {16, 0, 1, 64, 64}, .heads = 8, .sequences = sequences};
  const Buffer scratch(AttentionScratchBytes(attention.layer, 8, kContext, 64));
  EXPECT_EQ(AttentionPlan(attention, scratch.bytes(), 2).tasks(), 100);
  attention.sequences = attention.sequences.first(1);
  EXPECT_EQ(AttentionPlan(attention, scratch.bytes(), 64).tasks(), 64);
}

}  // namespace
}  // namespace kvkeep::kernels
