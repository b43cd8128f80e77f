#include <type_traits>

#include "lib/cuda/kernels.h"
#include "lib/cuda/vector_kernels.cuh"
#include "lib/cuda/warp_attention.cuh"

namespace kvkeep::cuda {
namespace {

// A thread block for each task, KV head and slice, the last changing fastest: neighbours then read
// the same pages at about the same time.
template <int kWarps>
__device__ void RunTask(const AttentionArguments& arguments) {
  const kernels::PagedLayer& layer = arguments.attention.layer;
  const int slices = DivideUp(layer.value_dim, kSliceDims);
  const int first_dim = blockIdx.x % slices * kSliceDims;
  const Slice slice{first_dim, Min(layer.value_dim - first_dim, kSliceDims)};
  const int kv_head = blockIdx.x / slices % layer.kv_heads;
  const AttentionTask task = arguments.tasks[blockIdx.x / slices / layer.kv_heads];

  // Two threads copy each query.
  uint4* queries = ptx::SharedMemory() + arguments.tile_layout.total;
  const int64_t vector = QueryOf(arguments.attention, task, kv_head, threadIdx.x / 2).vector;
  const auto* from =
      reinterpret_cast<const uint4*>(arguments.scratch.queries + vector * layer.key_dim);
  for (int i = threadIdx.x % 2; i < layer.key_dim / kChunkHalves; i += 2) {
    ptx::CopyAsync(queries + threadIdx.x / 2 * QueryStride(layer.key_dim) + i, from + i);
  }

  const TileReader<kWarps * kLanes> reader(layer, arguments.tile_layout,
                                           arguments.pages + task.sequence.first_page, kv_head,
                                           slice, ptx::SharedMemory());
  WarpAttention warp(arguments, task, kv_head, slice, queries);
  Partial merged;
  // The first rounds only fetch. Each makes one group of copies, even if that is empty.
  for (int tile = task.first_tile - (kStages - 1); tile < task.end_tile; ++tile) {
    ptx::AwaitCopies<kStages - 2>();
    __syncthreads();
    if (tile + kStages - 1 < task.end_tile) reader.Fetch(tile + kStages - 1);
    ptx::CommitCopies();
    if (tile < task.first_tile) continue;
    if (!reader.IsHole(tile)) warp.Attend(tile, reader.Open(tile));
    if (kWarps > 1 && (tile + 1) % kSegmentTiles == 0) merged.Add(warp.EndSegment());
  }
  ptx::CommitCopies();  // A task with no tiles has still asked for its queries.
  ptx::AwaitCopies<0>();
  merged.Add(warp.EndSegment());
  warp.Write(merged);
}

__global__ void __launch_bounds__(kLanes)
    DecodeKernel(const __grid_constant__ AttentionArguments arguments) {
  RunTask<1>(arguments);
}

__global__ void __launch_bounds__(kPrefillWarps* kLanes)
    PrefillKernel(const __grid_constant__ AttentionArguments arguments) {
  RunTask<kPrefillWarps>(arguments);
}

int SharedBytes(const kernels::PagedLayer& layer, int warps) {
  return (LayOutTiles(layer).total + warps * kWarpQueries * QueryStride(layer.key_dim)) *
         sizeof(uint4);
}

// Calls `visit` with each array and its length. Those that need most alignment come first.
template <typename Visit>
void ForEachArray(const Attention& attention, int64_t partials, AttentionScratch& scratch,
                  const Visit& visit) {
  const kernels::PagedLayer& layer = attention.layer;
  const int64_t vectors = attention.queries.rows * attention.queries.heads;
  visit(scratch.partial_values, partials * attention.queries.heads * layer.value_dim);
  visit(scratch.queries, vectors * layer.key_dim);
  visit(scratch.mean_terms, kernels::HasTurningMeans(layer) ? vectors * layer.key_dim : 0);
  visit(scratch.partial_normalizers, partials * attention.queries.heads);
  visit(scratch.factors, vectors);
}

}  // namespace

int32_t AttentionSharedBytes(const kernels::PagedLayer& layer) {
  return SharedBytes(layer, kPrefillWarps);
}

cudaError_t AllowAttentionSharedBytes(int32_t bytes) {
  constexpr cudaFuncAttribute kLimit = cudaFuncAttributeMaxDynamicSharedMemorySize;
  const cudaError_t result = cudaFuncSetAttribute(DecodeKernel, kLimit, bytes);
  return result == cudaSuccess ? cudaFuncSetAttribute(PrefillKernel, kLimit, bytes) : result;
}

int64_t AttentionScratchBytes(const Attention& attention, int32_t partials) {
  int64_t bytes = 0;
  AttentionScratch unused{};
  ForEachArray(attention, partials, unused,
               [&](auto* array, int64_t length) { bytes += length * sizeof(*array); });
  return bytes;
}

cudaError_t LaunchAttention(const Attention& attention, const AttentionTables& tables,
                            std::byte* scratch, cudaStream_t stream) {
  const kernels::PagedLayer& layer = attention.layer;
  AttentionArguments arguments{attention, tables.pages, tables.sinks,      tables.rows,
                               nullptr,   {},           LayOutTiles(layer)};
  ForEachArray(attention, tables.partials, arguments.scratch, [&](auto*& array, int64_t length) {
    array = reinterpret_cast<std::remove_reference_t<decltype(array)>>(scratch);
    scratch += length * sizeof(*array);
  });

  cudaError_t result = cudaSuccess;
  const auto launch = [&](auto kernel, int64_t blocks, int warps, int shared_bytes) {
    if (result != cudaSuccess || blocks == 0) return;
    result = Launch(kernel, dim3(blocks), warps * kLanes, shared_bytes, stream, arguments);
  };
  const auto over_vectors = [&](auto kernel, int dim) {
    const int64_t vectors = attention.queries.rows * attention.queries.heads;
    launch(kernel, DivideUp<int64_t>(vectors, kVectorWarps), kVectorWarps,
           kVectorWarps * dim * sizeof(float));
  };
  const auto over_tasks = [&](auto kernel, std::span<const AttentionTask> tasks, int warps) {
    arguments.tasks = tasks.data();
    launch(kernel, tasks.size() * layer.kv_heads * DivideUp(layer.value_dim, kSliceDims), warps,
           SharedBytes(layer, warps));
  };
  over_vectors(QueriesKernel, layer.key_dim);
  over_tasks(DecodeKernel, tables.decode, 1);
  over_tasks(PrefillKernel, tables.prefill, kPrefillWarps);
  over_vectors(OutputsKernel, layer.value_dim);
  return result;
}

}  // namespace kvkeep::cuda
