#include "server/llama/weight_store.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "server/llama/tensors.h"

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

WeightStore::WeightStore(const Survey& survey) {
  int64_t total_bytes = 0;
  for (const ggml_tensor* original : survey.matrices) {
    if (!PackedFormat(original->type) || original->ne[3] != 1) continue;
    const Matrix matrix{original, survey.readers.at(original->data), total_bytes};
    if (!matrices_.try_emplace(original->data, matrix).second) continue;
    total_bytes += kernels::PackedBytes(ShapeOf(original)) * original->ne[2];
  }
  if (matrices_.empty()) return;

  buffer_ = kernels::Buffer(total_bytes);
  for (auto& [address, matrix] : matrices_) {
    const kernels::WeightShape shape = ShapeOf(matrix.original);
    const std::byte* first = buffer_.bytes().data() + matrix.offset_bytes;
    for (int64_t slice = 0; slice < matrix.original->ne[2]; ++slice) {
      matrix.slices.push_back({shape, first + slice * kernels::PackedBytes(shape)});
    }
  }
}

bool WeightStore::has_low_bit_weights() const {
  return std::ranges::any_of(matrices_, [](const auto& entry) {
    return kernels::IsLowBit(entry.second.slices.front().shape.format);
  });
}

std::span<const kernels::PackedWeights> WeightStore::Find(const ggml_tensor* tensor) const {
  const auto found = matrices_.find(tensor->data);
  if (tensor->op != GGML_OP_NONE || found == matrices_.end()) return {};
  return found->second.slices;
}

void WeightStore::MoveReader(const ggml_tensor* tensor) {
  if (Find(tensor).empty()) return;
  Matrix& matrix = matrices_.at(tensor->data);
  Fill(matrix);
  if (--matrix.readers == 0) ReleasePages(matrix.original);
}

void WeightStore::PackRest() {
  for (auto& [address, matrix] : matrices_) Fill(matrix);
}

void WeightStore::Fill(Matrix& matrix) {
  if (std::exchange(matrix.filled, true)) return;
  const kernels::WeightShape shape = ShapeOf(matrix.original);
  std::byte* first = buffer_.bytes().data() + matrix.offset_bytes;
  for (int64_t slice = 0; slice < matrix.original->ne[2]; ++slice) {
    kernels::PackWeights(shape, RowAt<void>(matrix.original, 0, slice), matrix.original->nb[1],
                         first + slice * kernels::PackedBytes(shape));
  }
}

}  // namespace kvkeep
