// The transforms of kv_transform.h, and the search for an int4 scale, in vectors and with the same
// bits. Compiled once for each instruction set. A quantised head's size is a multiple of 16.
#if defined(KVKEEP_KERNELS_TRANSFORM_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KVKEEP_KERNELS_TRANSFORM_INL_H
#undef KVKEEP_KERNELS_TRANSFORM_INL_H
#else
#define KVKEEP_KERNELS_TRANSFORM_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

#include "lib/attention/kv_transform.h"

HWY_BEFORE_NAMESPACE();
namespace kvkeep::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// No wider with AVX-512, since a head is only a few vectors.
using ChannelTag = hn::CappedTag<float, 8>;
using Channels = hn::Vec<ChannelTag>;
inline constexpr ChannelTag kChannels;
inline constexpr int64_t kChannelLanes = hn::MaxLanes(kChannels);

HWY_INLINE Channels LoadChannels(const float* from) { return hn::LoadU(kChannels, from); }

// 1 in each lane that is the lower of two which are `kStride` apart, and -1 in the others.
template <int kStride>
HWY_INLINE Channels Signs() {
  static constexpr auto kSign = [](int lane) { return (lane & kStride) == 0 ? 1.0F : -1.0F; };
  static constexpr float kSigns[] = {kSign(0), kSign(1), kSign(2), kSign(3),
                                     kSign(4), kSign(5), kSign(6), kSign(7)};
  return LoadChannels(kSigns);
}

// The butterflies whose two channels are in one vector. A product with a sign is exact.
template <typename Tag>
HWY_INLINE Channels RotateLanes(Tag tag, hn::Vec<Tag> x) {
  x = hn::MulAdd(x, Signs<1>(), hn::Reverse2(tag, x));
  x = hn::MulAdd(x, Signs<2>(), hn::Shuffle1032(x));
  if constexpr (hn::MaxLanes(tag) == 8) {
    x = hn::MulAdd(x, Signs<4>(), hn::ConcatLowerUpper(tag, x, x));
  }
  return x;
}

// All butterflies among the `kCount` vectors `before(first)` and on, in registers.
template <int kCount, typename Before, typename After>
HWY_INLINE void RotateRun(int64_t first, const Before& before, const After& after) {
  Channels x[kCount];
  HWY_UNROLL(8)
  for (int v = 0; v < kCount; ++v) x[v] = RotateLanes(kChannels, before(first + v * kChannelLanes));
  HWY_UNROLL(3)
  for (int stride = 1; stride < kCount; stride *= 2) {
    HWY_UNROLL(8)
    for (int v = 0; v < kCount; ++v) {
      if ((v & stride) != 0) continue;
      const Channels low = x[v];
      x[v] = hn::Add(low, x[v | stride]);
      x[v | stride] = hn::Sub(low, x[v | stride]);
    }
  }
  HWY_UNROLL(8)
  for (int v = 0; v < kCount; ++v) after(first + v * kChannelLanes, x[v]);
}

// Rotate, from `before(channel)` to `after(channel, rotated)`. `room` is for `dim` floats between.
template <typename Before, typename After>
HWY_INLINE void RotateBetween(int64_t dim, int64_t size, float norm, float* room,
                              const Before& before, const After& after) {
  const auto keep = [room](int64_t i, Channels x) HWY_ATTR { hn::StoreU(x, kChannels, room + i); };
  const auto finish = [&](int64_t i, Channels x)
                          HWY_ATTR { after(i, hn::Mul(x, hn::Set(kChannels, norm))); };
  const auto butterflies = [&](int64_t stride, const auto& store) HWY_ATTR {
    for (int64_t first = 0; first < dim; first += 2 * stride) {
      for (int64_t i = first; i < first + stride; i += kChannelLanes) {
        const Channels low = LoadChannels(room + i);
        const Channels high = LoadChannels(room + i + stride);
        store(i, hn::Add(low, high));
        store(i + stride, hn::Sub(low, high));
      }
    }
  };
  constexpr int64_t kRun = 8 * kChannelLanes;
  if (size == kRun) {
    for (int64_t i = 0; i < dim; i += kRun) RotateRun<8>(i, before, finish);
    return;
  }
  int64_t stride = size > kRun ? kRun : kChannelLanes;
  for (int64_t i = 0; i < dim; i += stride) {
    if (size > kRun) {
      RotateRun<8>(i, before, keep);
    } else {
      RotateRun<1>(i, before, keep);
    }
  }
  for (; 2 * stride < size; stride *= 2) butterflies(stride, keep);
  butterflies(stride, finish);
}

// One head's keys or values.
class HeadTransform {
 public:
  HeadTransform(const PagedLayer& layer, KvSide side, int32_t kv_head)
      : layer_(layer),
        side_(side),
        kv_head_(kv_head),
        head_(HeadConstants(layer, side, kv_head)),
        dim_(DimOf(layer, side)),
        size_(RotationSize(layer, side)),
        norm_(1 / sqrtf(static_cast<float>(size_))) {}

  // What ToStored adds to every vector of the tile that holds `position`.
  void FindOffsets(int32_t position, float* offsets) const {
    std::fill_n(offsets, dim_, -0.0F);  // Which changes nothing that it is added to.
    if (head_.means != nullptr) AddMean(layer_, side_, head_.means, position, -1, offsets);
  }

  // As ToStored, from `vector` to `stored`.
  HWY_INLINE bool Store(const float* vector, int32_t position, const float* offsets,
                        float* stored) const {
    const float* scales = head_.scales;
    auto in_range = hn::FirstN(kChannels, kChannelLanes);
    const auto check = [&](Channels x) HWY_ATTR {
      in_range = hn::And(in_range, hn::Le(hn::Abs(x), hn::Set(kChannels, kLargestHalf)));
      return x;
    };
    RotateBetween(
        dim_, size_, norm_, stored,
        [&](int64_t i) HWY_ATTR {
          const Channels x = hn::Add(check(LoadChannels(vector + i)), LoadChannels(offsets + i));
          return scales == nullptr ? x : hn::Div(x, LoadChannels(scales + i));
        },
        [&](int64_t i, Channels x) HWY_ATTR { hn::StoreU(check(x), kChannels, stored + i); });
    if (hn::AllTrue(kChannels, in_range)) return false;
    std::copy_n(vector, dim_, stored);
    return ToStored(layer_, side_, kv_head_, position, stored);
  }

  // As FromStored, of the values `sums * factor`. It overwrites `sums`.
  HWY_NOINLINE HWY_FLATTEN void Restore(float* sums, float factor, float weight,
                                        float* output) const {
    const float* means = head_.means;
    const float* scales = head_.scales;
    RotateBetween(
        dim_, size_, norm_, sums,
        [&](int64_t i)
            HWY_ATTR { return hn::Mul(LoadChannels(sums + i), hn::Set(kChannels, factor)); },
        [&](int64_t i, Channels x) HWY_ATTR {
          if (means != nullptr) {
            x = hn::Add(hn::Mul(x, LoadChannels(scales + i)),
                        hn::Mul(hn::Set(kChannels, weight), LoadChannels(means + i)));
          }
          hn::StoreU(x, kChannels, output + i);
        });
  }

  // Of `query * factor`, so that query . key = transformed query . stored key + query . mean.
  HWY_NOINLINE HWY_FLATTEN void TransformQuery(const float* query, float factor,
                                               float* transformed) const {
    const float* scales = head_.scales;
    RotateBetween(
        dim_, size_, norm_, transformed,
        [&](int64_t i) HWY_ATTR {
          const Channels x = hn::Mul(LoadChannels(query + i), hn::Set(kChannels, factor));
          return scales == nullptr ? x : hn::Mul(x, LoadChannels(scales + i));
        },
        [&](int64_t i, Channels x) HWY_ATTR { hn::StoreU(x, kChannels, transformed + i); });
  }

 private:
  const PagedLayer& layer_;
  KvSide side_;
  int32_t kv_head_;
  ChannelConstants head_;
  int64_t dim_;
  int64_t size_;
  float norm_;
};

// MeanTerms, for the queries of one KV head.
class MeanTermsOfHead {
 public:
  // The layer HasTurningMeans. `room` is for a key, and must last.
  MeanTermsOfHead(const PagedLayer& layer, int32_t kv_head, float* room)
      : pairs_(layer.transform.pairs), dim_(layer.key_dim), paired_means_(room) {
    const float* means = HeadConstants(layer, KvSide::kKeys, kv_head).means;
    for (int64_t row = 0; row < dim_; ++row) {
      room[row] = means[pairs_[row]];
      are_neighbours_ &= pairs_[row] == row;
      are_of_halves_ &= pairs_[row] == (row + row % 2 * dim_) / 2;
    }
  }

  // Of `query * factor`.
  HWY_INLINE void Make(const float* query, float factor, float* terms) const {
    const float* paired_means = paired_means_;
    const int64_t dim = dim_;
    const auto make = [&](int64_t row, Channels paired) HWY_ATTR {
      const Channels x = hn::Mul(paired, hn::Set(kChannels, factor));
      const Channels means = LoadChannels(paired_means + row);
      const Channels crossed = hn::Mul(hn::Reverse2(kChannels, x), hn::DupOdd(means));
      hn::StoreU(hn::MulAdd(crossed, Signs<1>(), hn::Mul(x, hn::DupEven(means))), kChannels,
                 terms + row);
    };
    const float* paired = are_neighbours_ ? query : terms;
    if (are_of_halves_) {
      for (int64_t i = 0; i < dim / 2; i += kChannelLanes) {
        hn::StoreInterleaved2(LoadChannels(query + i), LoadChannels(query + dim / 2 + i), kChannels,
                              terms + 2 * i);
      }
    } else if (!are_neighbours_) {
      for (int64_t row = 0; row < dim; ++row) terms[row] = query[pairs_[row]];
    }
    HWY_UNROLL(2)
    for (int64_t row = 0; row < dim; row += kChannelLanes) make(row, LoadChannels(paired + row));
  }

 private:
  const int32_t* pairs_;
  int64_t dim_;
  const float* paired_means_;
  // The usual two ways to pair channels.
  bool are_neighbours_ = true;
  bool are_of_halves_ = true;
};

// A magnitude's bucket is its size at a stretch of 1, over this. That is less than the distance of
// two thresholds at any stretch, so in each try the bucket leaves two levels to choose from.
inline constexpr float kInt4BucketWidth = 8;

struct Int4Bucket {
  float thresholds[kInt4Tries];
  float lower[kInt4Tries];
  float upper[kInt4Tries];
};

// The last has only the highest level.
alignas(32) inline constexpr auto kInt4Buckets = [] {
  std::array<Int4Bucket, 19> buckets{};
  for (size_t i = 0; i < buckets.size(); ++i) {
    for (int32_t attempt = 0; attempt < kInt4Tries; ++attempt) {
      // With a margin for rounding.
      const float least = static_cast<float>(i) * kInt4BucketWidth / Int4Stretch(attempt) - 0.5F;
      int32_t rank = 1;
      while (rank < kInt4Ranks - 1 && Int4Threshold(rank) < least) ++rank;
      buckets[i].thresholds[attempt] = Int4Threshold(rank);
      buckets[i].lower[attempt] = static_cast<float>(Int4Level(rank - 1));
      buckets[i].upper[attempt] = static_cast<float>(Int4Level(rank));
    }
  }
  return buckets;
}();

// As Int4Scale, with a try in each lane. Sums of levels' squares are whole numbers below 2^24, and
// so the same in any order.
HWY_INLINE float FindInt4Scale(const float* vector, int32_t dim) {
  static_assert(Int4Level(kInt4Ranks - 1) * Int4Level(kInt4Ranks - 1) * kMaxQuantisedDim < 1 << 24);
  const float deviation = DeviationOf(vector, dim);
  if (deviation < kLeastScale) return 0;
  const hn::RebindToSigned<ChannelTag> ints;
  float magnitudes[kMaxQuantisedDim];
  int32_t buckets[kMaxQuantisedDim];
  const Channels to_bucket = hn::Set(kChannels, kInt4Deviation / kInt4BucketWidth / deviation);
  for (int64_t i = 0; i < dim; i += kChannelLanes) {
    const Channels magnitude = hn::Abs(LoadChannels(vector + i));
    hn::StoreU(magnitude, kChannels, magnitudes + i);
    const Channels bucket =
        hn::Min(hn::Mul(magnitude, to_bucket), hn::Set(kChannels, kInt4Buckets.size() - 1));
    hn::StoreU(hn::ConvertTo(ints, bucket), ints, buckets + i);
  }

  float scales[kInt4Tries];
  float explained[kInt4Tries];
  for (int32_t i = 0; i < kInt4Tries; ++i) scales[i] = Int4InverseScale(deviation, i);
  for (int64_t attempt = 0; attempt < kInt4Tries; attempt += kChannelLanes) {
    const Channels inverse_scales = LoadChannels(scales + attempt);
    Channels products = hn::Zero(kChannels);
    Channels squares = hn::Zero(kChannels);
    // Four of a LaneSum's lanes at a time.
    for (int64_t lane = 0; lane < kQuantisedDimMultiple; lane += 4) {
      Channels lane_products[4];
      Channels lane_squares[4];
      HWY_UNROLL(4)
      for (int j = 0; j < 4; ++j) lane_products[j] = lane_squares[j] = hn::Zero(kChannels);
      for (int64_t i = lane; i < dim; i += kQuantisedDimMultiple) {
        HWY_UNROLL(4)
        for (int j = 0; j < 4; ++j) {
          const Channels magnitude = hn::Set(kChannels, magnitudes[i + j]);
          const Int4Bucket& bucket = kInt4Buckets[buckets[i + j]];
          const Channels level = hn::IfThenElse(
              hn::Gt(hn::Mul(magnitude, inverse_scales), LoadChannels(bucket.thresholds + attempt)),
              LoadChannels(bucket.upper + attempt), LoadChannels(bucket.lower + attempt));
          lane_products[j] = hn::Add(lane_products[j], hn::Mul(level, magnitude));
          lane_squares[j] = hn::MulAdd(level, level, lane_squares[j]);
        }
      }
      HWY_UNROLL(4)
      for (int j = 0; j < 4; ++j) {
        products = hn::Add(products, lane_products[j]);
        squares = hn::Add(squares, lane_squares[j]);
      }
    }
    const Channels scale = hn::Div(products, squares);
    hn::StoreU(scale, kChannels, scales + attempt);
    hn::StoreU(hn::Mul(scale, products), kChannels, explained + attempt);
  }
  const float most = hn::GetLane(hn::MaxOfLanes(
      kChannels,
      hn::Max(LoadChannels(explained), LoadChannels(explained + kInt4Tries - kChannelLanes))));
  uint32_t best = 0;  // A bit for each try, since a branch here would be mispredicted.
  HWY_UNROLL(8)
  for (int32_t i = 0; i < kInt4Tries; ++i) best |= uint32_t{explained[i] == most} << i;
  return scales[std::countr_zero(best)];
}

// As ChooseScale.
HWY_INLINE ScaleBits FindScale(KvType type, const float* vector, int32_t dim) {
  return type == KvType::kInt4 ? EncodeScale(FindInt4Scale(vector, dim))
                               : ChooseScale(type, vector, dim);
}

}  // namespace kvkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
