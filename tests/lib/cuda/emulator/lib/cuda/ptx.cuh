// Takes the place of src/lib/cuda/ptx.cuh, which says what these do.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

namespace kvkeep::cuda::ptx {

uint4* SharedMemory();

// The target is NaN from the start of a copy until it is awaited.
void CopyAsync(uint4* to, const uint4* from);
void CommitCopies();
void AwaitCopiesBut(size_t latest);
template <int kLatest>
void AwaitCopies() {
  AwaitCopiesBut(kLatest);
}

void LoadMatrices(uint32_t (&words)[4], const uint4* row);
void LoadTransposed(uint32_t (&words)[4], const uint4* row);
void MultiplyAdd(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
uint32_t PackHalves(float low, float high);
float HalfToFloat(uint16_t half);
uint16_t FloatToBFloat(float value);
uint32_t SubtractHalves(uint32_t from, uint32_t pair);
float Exp2(float x);

}  // namespace kvkeep::cuda::ptx
