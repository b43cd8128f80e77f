// The kernels before and after attention proper, in which a warp takes one head of one row.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "lib/cuda/attention_state.cuh"
#include "lib/cuda/elements.cuh"

namespace kvkeep::cuda {

inline constexpr int kVectorWarps = 4;

// A warp's vector, and its place in shared memory.
struct WarpVector {
  __device__ WarpVector(const Attention& attention, int dim)
      : index(int64_t{blockIdx.x} * kVectorWarps + threadIdx.x / kLanes),
        row(index / attention.queries.heads),
        head(index % attention.queries.heads),
        kv_head(head / static_cast<int>(attention.queries.heads / attention.layer.kv_heads)),
        lane(threadIdx.x % kLanes),
        dim(dim),
        elements(reinterpret_cast<float*>(ptx::SharedMemory()) + threadIdx.x / kLanes * dim) {}

  // kernels::Rotate, shared out among the lanes.
  __device__ void Rotate(int size) const {
    for (int stride = 1; stride < size; stride *= 2) {
      __syncwarp();
      for (int pair = lane; pair < dim / 2; pair += kLanes) {
        const int low = 2 * pair - (pair & (stride - 1));
        const float a = elements[low];
        const float b = elements[low + stride];
        elements[low] = a + b;
        elements[low + stride] = a - b;
      }
    }
    __syncwarp();
    const float norm = 1 / sqrtf(size);
    for (int i = lane; i < dim; i += kLanes) elements[i] *= norm;
  }

  int64_t index;
  int row;
  int head;
  int kv_head;
  int lane;
  int dim;
  float* elements;
};

// In units of log 2 a position. Heads past the largest power of two go in between the others.
__device__ inline float AlibiSlope(const Attention& attention, int head) {
  if (attention.max_alibi_bias <= 0) return 0;
  int whole = 1;
  while (whole <= attention.queries.heads / 2) whole *= 2;
  const float rank = head < whole ? head + 1.0F : head - whole + 0.5F;
  return ptx::Exp2(-attention.max_alibi_bias * rank / whole) * kLog2E;
}

// Takes a query into the stored keys' basis, as the CPU kernels do, and rounds it to
// halves. A power of two is taken out first, so that it fits them whatever its size.
__global__ static void __launch_bounds__(kVectorWarps* kLanes)
    QueriesKernel(const __grid_constant__ AttentionArguments arguments) {
  const Attention& attention = arguments.attention;
  const kernels::PagedLayer& layer = attention.layer;
  const WarpVector query(attention, layer.key_dim);
  if (query.row >= attention.queries.rows) return;
  const float scale =
      attention.soft_cap == 0 ? attention.scale * kLog2E : attention.scale / attention.soft_cap;
  const int64_t start = VectorStart(attention.queries, query.row, query.head);
  for (int i = query.lane; i < query.dim; i += kLanes) {
    query.elements[i] = LoadElement(attention.queries, start + i);
  }

  if (kernels::HasTurningMeans(layer)) {
    float* terms = arguments.scratch.mean_terms + query.index * query.dim;
    __syncwarp();
    if (query.lane == 0) kernels::MeanTerms(layer, query.kv_head, query.elements, terms, 1);
    __syncwarp();
    const float* scales =
        kernels::HeadConstants(layer, kernels::KvSide::kKeys, query.kv_head).scales;
    for (int i = query.lane; i < query.dim; i += kLanes) {
      terms[i] *= scale;
      query.elements[i] *= scales[i];
    }
  }
  if (kernels::IsQuantised(layer, kernels::KvSide::kKeys)) {
    query.Rotate(kernels::RotationSize(layer, kernels::KvSide::kKeys));
  }

  float largest = 0x1p-100F;
  for (int i = query.lane; i < query.dim; i += kLanes) {
    largest = fmaxf(largest, fabsf(query.elements[i]));
  }
  for (int mask = 1; mask < kLanes; mask *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, mask));
  }
  const int exponent = ExponentOf(largest) - 10;
  for (int i = query.lane; i < query.dim; i += kLanes) {
    arguments.scratch.queries[query.index * query.dim + i] =
        ToHalf(query.elements[i] * PowerOfTwo(-exponent));
  }
  if (query.lane != 0) return;
  arguments.scratch.factors[query.index] = {scale * PowerOfTwo(exponent),
                                            AlibiSlope(attention, query.head)};
}

// Merges a vector's partials in order, and then its sink, and divides by the sum of their weights.
// Returns the share of that sum which is not the sink's.
__device__ inline float MergePartials(const AttentionArguments& arguments,
                                      const WarpVector& output) {
  const AttentionScratch& scratch = arguments.scratch;
  const RowPartials partials = arguments.rows[output.row];
  const int64_t heads = arguments.attention.queries.heads;
  float share = 1;
  for (int first = 0; first < output.dim; first += 4 * kLanes) {
    // Lanes past the end repeat the last one's work, to learn the share.
    const int own = Min(first + 4 * output.lane, output.dim - 4);
    Normalizer total;
    float4 sum{};
#pragma unroll 8
    for (int i = 0; i < partials.count; ++i) {
      const int64_t partial = (partials.first + i) * heads + output.head;
      const float4 next =
          *reinterpret_cast<const float4*>(scratch.partial_values + partial * output.dim + own);
      const MergeWeights weights = Merge(total, scratch.partial_normalizers[partial]);
      sum = {weights(sum.x, next.x), weights(sum.y, next.y), weights(sum.z, next.z),
             weights(sum.w, next.w)};
    }
    float factor = 1 / total.sum;
    if (arguments.sinks != nullptr) {
      const float before = total.sum;
      const float kept =
          Merge(total, {arguments.sinks[output.head] * kLog2E, kPeakWeight}).old_part;
      factor = kept / total.sum;
      share = before * factor;
    }
    if (own != first + 4 * output.lane) continue;
    *reinterpret_cast<float4*>(output.elements + own) = {sum.x * factor, sum.y * factor,
                                                         sum.z * factor, sum.w * factor};
  }
  __syncwarp();
  return share;
}

// Takes the result out of the stored values' basis, as kernels::FromStored does.
__global__ static void __launch_bounds__(kVectorWarps* kLanes)
    OutputsKernel(const __grid_constant__ AttentionArguments arguments) {
  const Attention& attention = arguments.attention;
  const kernels::PagedLayer& layer = attention.layer;
  const WarpVector output(attention, layer.value_dim);
  if (output.row >= attention.queries.rows) return;
  const float share = MergePartials(arguments, output);
  kernels::ChannelConstants constants;
  if (kernels::IsQuantised(layer, kernels::KvSide::kValues)) {
    output.Rotate(kernels::RotationSize(layer, kernels::KvSide::kValues));
    constants = kernels::HeadConstants(layer, kernels::KvSide::kValues, output.kv_head);
  }
  const int64_t start = VectorStart(attention.outputs, output.row, output.head);
  for (int i = output.lane; i < output.dim; i += kLanes) {
    float value = output.elements[i];
    if (constants.means != nullptr)
      value = value * constants.scales[i] + share * constants.means[i];
    StoreElement(attention.outputs, start + i, value);
  }
}

}  // namespace kvkeep::cuda
