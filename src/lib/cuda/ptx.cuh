// The PTX instructions that the kernels use beyond plain CUDA C++, one function each. The tests'
// emulator has a header of the same name, which is why nothing else belongs here.
//
// A fragment's layout is that of "Matrix Fragments for mma.m16n8k16" in the PTX manual. With
// g = lane / 4 and t = lane % 4 * 2, and a pair of 16-bit floats in each word, the first one low:
//   A, 16 x 16   a[0] = (g, t)   a[1] = (g + 8, t)   a[2] = (g, t + 8)   a[3] = (g + 8, t + 8)
//   B, 16 x 8    b0 = (t, g)     b1 = (t + 8, g)     with the pairs running down the column
//   C, 16 x 8    c[0], c[1] = (g, t), (g, t + 1)     c[2], c[3] = (g + 8, t), (g + 8, t + 1)
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

namespace kvkeep::cuda::ptx {

// The thread block's shared memory, as sized at the launch.
__device__ inline uint4* SharedMemory() {
  extern __shared__ uint4 shared[];
  return shared;
}

__device__ inline uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts to copy 16 aligned bytes from global to shared memory.
__device__ inline void CopyAsync(uint4* to, const uint4* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(SharedAddress(to)),
               "l"(__cvta_generic_to_global(from))
               : "memory");
}

// Makes a group of the copies that this thread has started since the last one.
__device__ inline void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's latest groups.
template <int kLatest>
__device__ inline void AwaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kLatest) : "memory");
}

// Loads four 8 x 8 matrices of 16-bit floats. Lane 8 * i + r names row r of matrix i, and a lane
// gets elements (g, t) and (g, t + 1) of each.
__device__ inline void LoadMatrices(uint32_t (&words)[4], const uint4* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(SharedAddress(row))
               : "memory");
}

// The same, but a lane gets (t, g) and (t + 1, g).
__device__ inline void LoadTransposed(uint32_t (&words)[4], const uint4* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(SharedAddress(row))
               : "memory");
}

// C += A B, on the tensor cores.
__device__ inline void MultiplyAdd(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                   uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Rounds each to the nearest 16-bit float.
__device__ inline uint32_t PackHalves(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline float HalfToFloat(uint16_t half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

__device__ inline uint16_t FloatToBFloat(float value) {
  uint16_t bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

__device__ inline uint32_t SubtractHalves(uint32_t from, uint32_t pair) {
  uint32_t difference;
  asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(difference) : "r"(from), "r"(pair));
  return difference;
}

// To two units in the last place. Exactly 1 at 0, and exactly 0 below -126.
__device__ inline float Exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

}  // namespace kvkeep::cuda::ptx
