#include "llama/weight_store.h"

#include <ggml-backend.h>

#include <algorithm>
#include <optional>

#include "base/check.h"
#include "llama/tensors.h"

namespace kvkeep {
namespace {

std::optional<kernels::WeightFormat> PackedFormat(ggml_type type) {
  switch (type) {
    case GGML_TYPE_F32:
      return kernels::WeightFormat::kF32;
    case GGML_TYPE_F16:
      return kernels::WeightFormat::kF16;
    case GGML_TYPE_BF16:
      return kernels::WeightFormat::kBF16;
    case GGML_TYPE_Q8_0:
      return kernels::WeightFormat::kQ8_0;
    case GGML_TYPE_Q4_0:
      return kernels::WeightFormat::kQ4_0;
    case GGML_TYPE_Q5_0:
      return kernels::WeightFormat::kQ5_0;
    case GGML_TYPE_Q4_K:
      return kernels::WeightFormat::kQ4_K;
    case GGML_TYPE_Q5_K:
      return kernels::WeightFormat::kQ5_K;
    case GGML_TYPE_Q6_K:
      return kernels::WeightFormat::kQ6_K;
    case GGML_TYPE_MXFP4:
      return kernels::WeightFormat::kMxfp4;
    default:
      return std::nullopt;
  }
}

kernels::WeightShape ShapeOf(const ggml_tensor* matrix) {
  return {.format = *PackedFormat(matrix->type), .rows = matrix->ne[1], .columns = matrix->ne[0]};
}

}  // namespace

WeightStore::WeightStore(std::span<const ggml_tensor* const> matrices) {
  std::vector<const ggml_tensor*> chosen;
  int64_t total_bytes = 0;
  for (const ggml_tensor* matrix : matrices) {
    if (!PackedFormat(matrix->type) || matrix->ne[3] != 1) continue;
    if (!packed_.try_emplace(matrix->data).second) continue;
    chosen.push_back(matrix);
    total_bytes += kernels::PackedBytes(ShapeOf(matrix)) * matrix->ne[2];
  }
  if (chosen.empty()) return;

  buffer_ = kernels::Buffer(total_bytes);
  std::byte* next = buffer_.bytes().data();
  for (const ggml_tensor* matrix : chosen) {
    const kernels::WeightShape shape = ShapeOf(matrix);
    for (int64_t slice = 0; slice < matrix->ne[2]; ++slice) {
      packed_[matrix->data].push_back(
          kernels::PackWeights(shape, RowAt<void>(matrix, 0, slice), matrix->nb[1], next));
      next += kernels::PackedBytes(shape);
    }
    // At once, so that no more than one matrix is ever in memory twice.
    KVKEEP_CHECK(std::string_view(ggml_backend_buffer_name(matrix->buffer)) == "CPU_Mapped");
    ReleasePages(matrix);
  }
}

bool WeightStore::has_low_bit_weights() const {
  return std::ranges::any_of(packed_, [](const auto& entry) {
    return kernels::IsLowBit(entry.second.front().shape.format);
  });
}

std::span<const kernels::PackedWeights> WeightStore::Find(const ggml_tensor* tensor) const {
  const auto found = packed_.find(tensor->data);
  if (tensor->op != GGML_OP_NONE || found == packed_.end()) return {};
  return found->second;
}

}  // namespace kvkeep
