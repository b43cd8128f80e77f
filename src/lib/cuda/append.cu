#include "lib/attention/kv_transform.h"
#include "lib/cuda/elements.cuh"
#include "lib/cuda/kernels.h"
#include "lib/cuda/launch.cuh"

namespace kvkeep::cuda {
namespace {

using kernels::KvSide;

constexpr int kAppendRows = 16;
constexpr int kAppendThreads = 128;
constexpr int kRowThreads = kAppendThreads / kAppendRows;

// In floats. It is odd, so that threads which each walk a vector use different banks.
__host__ __device__ constexpr int VectorStride(int dim) { return dim + 1; }

// One thread block for each run of rows (x), and each head's keys and then each one's values (y).
__global__ void __launch_bounds__(kAppendThreads)
    AppendKernel(const __grid_constant__ AppendArguments arguments) {
  const kernels::PagedLayer& layer = arguments.layer;
  const KvSide side = blockIdx.y < layer.kv_heads ? KvSide::kKeys : KvSide::kValues;
  const int kv_head = blockIdx.y % layer.kv_heads;
  const InputTensor& tensor = side == KvSide::kKeys ? arguments.keys : arguments.values;
  const int dim = kernels::DimOf(layer, side);
  const int first_row = blockIdx.x * kAppendRows;
  const int rows = Min<int64_t>(kAppendRows, tensor.rows - first_row);
  const int thread = threadIdx.x;
  auto* vectors = reinterpret_cast<float*>(ptx::SharedMemory());

  if (const int row = thread / kRowThreads; row < rows) {
    const int64_t start = VectorStart(tensor, first_row + row, kv_head);
    bool overflows = false;
#pragma unroll 8
    for (int i = thread % kRowThreads; i < dim; i += kRowThreads) {
      const float element = LoadElement(tensor, start + i);
      overflows |= kernels::Overflows(element);
      vectors[row * VectorStride(dim) + i] = kernels::Storable(element);
    }
    // Every thread that writes a row's flag writes the same value.
    if (overflows) arguments.overflowed[first_row + row] = 1;
  }
  __syncthreads();

  // A whole vector falls to one thread, which runs the CPU's own code on it.
  if (thread < rows && kernels::IsQuantised(layer, side)) {
    const RowPlace place = arguments.rows[first_row + thread];
    float* vector = vectors + thread * VectorStride(dim);
    if (kernels::ToStored(layer, side, kv_head, place.position, vector)) {
      arguments.overflowed[first_row + thread] = 1;
    }
    const kernels::TilePart part = kernels::PartOf(layer, side, kv_head, place.position);
    if (part.type != KvType::kF16) {
      kernels::StoreCodes(vector, side, dim, place.position % kTileTokens, part,
                          arguments.pages[place.page]);
    }
  }
  __syncthreads();

  // Neighbouring threads write neighbouring halves: a key's lie across tokens.
  const int row = side == KvSide::kKeys ? thread % kAppendRows : thread / kRowThreads;
  const int first = side == KvSide::kKeys ? thread / kAppendRows : thread % kRowThreads;
  if (row >= rows) return;
  const RowPlace place = arguments.rows[first_row + row];
  const kernels::TilePart part = kernels::PartOf(layer, side, kv_head, place.position);
  if (part.type != KvType::kF16) return;
  auto* halves = reinterpret_cast<uint16_t*>(arguments.pages[place.page] + part.codes_offset);
  for (int i = first; i < dim; i += kRowThreads) {
    halves[kernels::ElementIndex(side, dim, place.position % kTileTokens, i)] =
        ToHalf(vectors[row * VectorStride(dim) + i]);
  }
}

}  // namespace

cudaError_t LaunchAppend(const AppendArguments& arguments, cudaStream_t stream) {
  const kernels::PagedLayer& layer = arguments.layer;
  const dim3 blocks(DivideUp<int64_t>(arguments.keys.rows, kAppendRows),
                    layer.kv_heads * (layer.value_in_key ? 1 : 2));
  const int floats = kAppendRows * VectorStride(Max(layer.key_dim, layer.value_dim));
  return Launch(AppendKernel, blocks, kAppendThreads, floats * sizeof(float), stream, arguments);
}

}  // namespace kvkeep::cuda
