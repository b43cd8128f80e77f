#include "test_pool.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "check.h"
#include "lib/attention/kv_transform.h"

namespace kvkeep::cuda {

TestPool::TestPool(const PoolShape& shape, int32_t sequences, int32_t max_tokens) {
  const auto layer_bytes = [&](KvFormat format) {
    return int64_t{shape.block_tokens} * shape.kv_heads *
           (VectorBytes(format.keys, shape.key_dim) +
            (shape.value_in_key ? 0 : VectorBytes(format.values, shape.value_dim)));
  };
  const kernels::KvTransform transform =
      shape.calibrated ? MakeConstants(shape, max_tokens) : kernels::KvTransform();
  for (int32_t i = 0; i < shape.layers; ++i) {
    layers_.push_back({.block_tokens = shape.block_tokens,
                       .offset_bytes = i * layer_bytes(shape.format),
                       .kv_heads = shape.kv_heads,
                       .key_dim = shape.key_dim,
                       .value_dim = shape.value_dim,
                       .value_in_key = shape.value_in_key,
                       .format = shape.format,
                       .first_offset_bytes = i * layer_bytes({}),
                       .transform = transform});
  }
  block_bytes_ = shape.layers * layer_bytes({});  // Every block could be a sequence's first.
  const int32_t blocks = sequences * ((max_tokens - 1) / shape.block_tokens + 1);

  GpuInfo info;
  Require(DescribeGpu(0, info));
  device_ = std::make_unique<Device>(info);
  Require(device_->Open({block_bytes_}, blocks * block_bytes_, layers_, max_tokens));
  Arena& arena = device_->arena();
  stream_ = arena.gpu().MakeStream();
  for (int32_t i = 0; i < blocks; ++i) {
    arena.Commit({0, i});
    free_pages_.push_back(arena.At({0, i}).data());
  }
  std::ranges::shuffle(free_pages_, std::mt19937(blocks));
}

std::vector<std::byte*> TestPool::TakePages(int32_t tokens) {
  const int32_t count = (tokens - 1) / layers_[0].block_tokens + 1;
  std::vector<std::byte*> pages(free_pages_.end() - count, free_pages_.end());
  free_pages_.resize(free_pages_.size() - count);
  return pages;
}

kernels::KvTransform TestPool::MakeConstants(const PoolShape& shape, int32_t max_tokens) {
  std::mt19937 random(shape.key_dim);
  std::uniform_real_distribution<float> uniform(0.5, 2);
  for (const int side : {0, 1}) {
    for (int32_t i = 0; i < shape.kv_heads * (side == 0 ? shape.key_dim : shape.value_dim); ++i) {
      means_[side].push_back(uniform(random) - 1.25F);
      scales_[side].push_back(uniform(random));
    }
  }
  // RoPE leaves alone the channels that are also a value.
  const int32_t still = shape.value_in_key ? shape.value_dim : 0;
  cos_sin_.resize(kernels::CosSinIndex(shape.key_dim, max_tokens - 1, shape.key_dim - 1) + 1);
  for (int32_t row = 0; row < shape.key_dim; row += 2) {
    pairs_.insert(pairs_.end(), {row + 1, row});
    for (int32_t position = 0; position < max_tokens; position += kernels::kTileTokens) {
      const double angle = row < still ? 0 : position / (1.0 + row);
      cos_sin_[kernels::CosSinIndex(shape.key_dim, position, row)] = std::cos(angle);
      cos_sin_[kernels::CosSinIndex(shape.key_dim, position, row + 1)] = std::sin(angle);
    }
  }
  return {{means_[0].data(), scales_[0].data()},
          {means_[1].data(), scales_[1].data()},
          pairs_.data(),
          cos_sin_.data()};
}

}  // namespace kvkeep::cuda
