// Layers of one shape on the first GPU, with pages to hand out. For the checks and the benchmark.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "lib/cuda/device.h"

namespace kvkeep::cuda {

struct PoolShape {
  int32_t kv_heads = 1;
  int32_t key_dim = 32;
  int32_t value_dim = key_dim;
  bool value_in_key = false;
  KvFormat format;
  int32_t block_tokens = 16;
  bool calibrated = false;  // With made-up constants.
  int32_t layers = 2;
};

class TestPool {
 public:
  // It has room for so many sequences of so many tokens.
  TestPool(const PoolShape& shape, int32_t sequences, int32_t max_tokens);

  Device& device() { return *device_; }
  cudaStream_t stream() const { return stream_.get(); }
  int64_t block_bytes() const { return block_bytes_; }

  // With its constants in the host's memory.
  const kernels::PagedLayer& host_layer(int32_t index) const { return layers_[index]; }

  // Pages of zeros, from all over the arena.
  std::vector<std::byte*> TakePages(int32_t tokens);

  std::unique_ptr<Step> BeginStep(const std::vector<kernels::PagedSequence>& sequences) {
    return device_->BeginStep({&sequences, 1}, stream());
  }

 private:
  kernels::KvTransform MakeConstants(const PoolShape& shape, int32_t max_tokens);

  std::vector<float> means_[2];  // Of keys, and of values.
  std::vector<float> scales_[2];
  std::vector<int32_t> pairs_;
  std::vector<float> cos_sin_;
  std::vector<kernels::PagedLayer> layers_;
  int64_t block_bytes_ = 0;
  OwnedStream stream_;
  std::unique_ptr<Device> device_;
  std::vector<std::byte*> free_pages_;
};

}  // namespace kvkeep::cuda
