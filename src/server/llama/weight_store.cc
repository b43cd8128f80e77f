#include "server/llama/weight_store.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "server/llama/tensors.h"

namespace kvkeep {
namespace {

std::optional<kernels::WeightFormat> PackedFormat(ggml_type type) {
  using enum kernels::WeightFormat;
  static const std::map<ggml_type, kernels::WeightFormat> kFormats = {
      {GGML_TYPE_F32, kF32},    {GGML_TYPE_F16, kF16},   {GGML_TYPE_BF16, kBF16},
      {GGML_TYPE_Q8_0, kQ8_0},  {GGML_TYPE_Q4_0, kQ4_0}, {GGML_TYPE_Q5_0, kQ5_0},
      {GGML_TYPE_Q4_K, kQ4_K},  {GGML_TYPE_Q5_K, kQ5_K}, {GGML_TYPE_Q6_K, kQ6_K},
      {GGML_TYPE_MXFP4, kMxfp4}};
  return kFormats.contains(type) ? std::optional(kFormats.at(type)) : std::nullopt;
}

kernels::WeightShape ShapeOf(const ggml_tensor* matrix) {
  return {.format = *PackedFormat(matrix->type), .rows = matrix->ne[1], .columns = matrix->ne[0]};
}

}  // namespace

WeightStore::WeightStore(const GraphInfo& graph) {
  int64_t total_bytes = 0;
  for (const ggml_tensor* original : graph.matrices) {
    if (!PackedFormat(original->type) || original->ne[3] != 1) continue;
    const Matrix matrix{original, graph.readers.at(original->data), total_bytes};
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

void ReleasePages(const ggml_tensor* tensor) {
  const auto page_bytes = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  void* start = tensor->data;
  size_t size_bytes = ggml_nbytes(tensor);
  if (std::align(page_bytes, page_bytes, start, size_bytes) == nullptr) return;
  size_bytes -= size_bytes % page_bytes;
  // Or the system could make huge pages around the neighbours that stay, and so fill this in again.
  madvise(start, size_bytes, MADV_NOHUGEPAGE);
  madvise(start, size_bytes, MADV_DONTNEED);
}

}  // namespace kvkeep
