// The vector forms of the transforms and codecs, against the plain ones that CUDA shares.
#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "lib/attention/attention.h"
#include "lib/attention/kv_transform.h"
#include "lib/attention/support.h"
#include "lib/memory/buffer.h"

namespace kvkeep::kernels {
namespace {

enum class Pairing { kNeighbours, kHalves, kHalvesOfAPart };

// One KV head with made-up constants, and two blocks, of which the second is quantised.
class TransformedHead {
 public:
  static constexpr int32_t kTokens = 32;

  TransformedHead(int32_t dim, KvType type, Pairing pairing)
      : means_(RandomFloats(dim, 1)),
        scales_(RandomFloats(dim, 2)),
        cos_sin_(RandomFloats(int64_t{dim} * kCosSinTiles, 3)),
        pairs_(dim),
        block_bytes_(int64_t{16} * 2 * VectorBytes(KvType::kF16, dim)),
        memory_(2 * block_bytes_),
        pages_{memory_.data(), memory_.data() + block_bytes_} {
    for (float& scale : scales_) scale = 1 + scale / 2;
    std::iota(pairs_.begin(), pairs_.end(), 0);
    const int32_t split = pairing == Pairing::kHalves ? dim : dim / 2;
    for (int32_t i = 0; pairing != Pairing::kNeighbours && i < split; ++i) {
      pairs_[i] = (i + i % 2 * split) / 2;
    }
    const ChannelConstants constants{means_.data(), scales_.data()};
    layer_ = {.block_tokens = 16,
              .kv_heads = 1,
              .key_dim = dim,
              .value_dim = dim,
              .format = {type, type},
              .transform = {constants, constants, pairs_.data(), cos_sin_.data()}};
  }

  const PagedLayer& layer() const { return layer_; }

  // As both keys and values. Returns the rows that overflowed.
  std::vector<uint8_t> Append(const std::vector<float>& rows) {
    const PagedSequence sequence{pages_, 0, kTokens};
    std::vector<uint8_t> overflowed(kTokens);
    AppendKeys(layer_, {&sequence, 1}, {rows.data(), layer_.key_dim}, team_, overflowed);
    AppendValues(layer_, {&sequence, 1}, {rows.data(), layer_.key_dim}, team_, overflowed);
    return overflowed;
  }

  std::vector<std::byte> SecondBlock() const { return {pages_[1], pages_[1] + block_bytes_}; }

  std::vector<float> Attend(const std::vector<float>& queries) {
    const PagedSequence sequence{pages_, 0, kTokens};
    std::vector<float> outputs(queries.size());
    Attention attention{.layer = layer_,
                        .heads = 1,
                        .scale = 0.3F,
                        .queries = {queries.data(), layer_.key_dim},
                        .outputs = {outputs.data(), layer_.key_dim}};
    attention.sequences = {&sequence, 1};
    const Buffer scratch(AttentionScratchBytes(layer_, 1, kTokens, 1));
    kernels::Attend(attention, scratch.bytes(), team_);
    return outputs;
  }

 private:
  std::vector<float> means_;
  std::vector<float> scales_;
  std::vector<float> cos_sin_;
  std::vector<int32_t> pairs_;
  int64_t block_bytes_;
  std::vector<std::byte> memory_;
  std::vector<std::byte*> pages_;
  PagedLayer layer_;
  Team team_{1};
};

TEST(VectorTransforms, StoreThePlainCodesAndScales) {
  for (const int32_t dim : {16, 48, 64, 96, 128, 512}) {
    std::vector<float> rows = RandomFloats(int64_t{dim} * TransformedHead::kTokens, dim);
    const auto row = [&](int64_t position) { return std::span(rows).subspan(position * dim, dim); };
    for (float& x : row(17)) x += 50;    // One rotated channel has nearly all of it.
    for (float& x : row(18)) x += 3e4F;  // It overflows only once it is rotated.
    for (float& x : row(19)) x *= 1e4F;
    row(20)[3] = NAN;
    row(21)[5] = 7e4F;
    for (const KvType type : {KvType::kFp8, KvType::kInt8, KvType::kInt4}) {
      TransformedHead head(dim, type, Pairing::kHalves);
      std::vector<std::byte> block = head.SecondBlock();
      std::vector<uint8_t> overflowed(TransformedHead::kTokens);
      for (int32_t position = 16; position < TransformedHead::kTokens; ++position) {
        for (const KvSide side : {KvSide::kKeys, KvSide::kValues}) {
          std::vector<float> vector(row(position).begin(), row(position).end());
          if (ToStored(head.layer(), side, 0, position, vector.data())) overflowed[position] = 1;
          StoreCodes(vector.data(), side, dim, position - 16,
                     PartOf(head.layer(), side, 0, position), block.data());
        }
      }
      ASSERT_EQ(std::reduce(overflowed.begin(), overflowed.end(), 0), 3);
      ForEachTarget([&] {
        EXPECT_EQ(head.Append(rows), overflowed);
        EXPECT_TRUE(head.SecondBlock() == block) << dim << " " << KvFormatName({type, type});
      });
    }
  }
}

// These were recorded with the plain forms. A new hash needs a new kKernelVersion.
TEST(VectorTransforms, GiveTheRecordedOutputsHoweverChannelsArePaired) {
  ForEachTarget([] {
    if (!TargetFusesMultiplyAdd()) return;
    for (const auto& [pairing, hash] : {std::pair{Pairing::kNeighbours, 4224933971U},
                                        {Pairing::kHalves, 2860101886U},
                                        {Pairing::kHalvesOfAPart, 694512793U}}) {
      std::vector<float> outputs;
      for (const int32_t dim : {48, 64, 96, 128, 256}) {
        TransformedHead head(dim, KvType::kInt8, pairing);
        head.Append(RandomFloats(int64_t{dim} * TransformedHead::kTokens, 4));
        const std::vector<float> more =
            head.Attend(RandomFloats(int64_t{dim} * TransformedHead::kTokens, 5));
        outputs.insert(outputs.end(), more.begin(), more.end());
      }
      EXPECT_EQ(HashBits(outputs), hash);
    }
  });
}

}  // namespace
}  // namespace kvkeep::kernels
