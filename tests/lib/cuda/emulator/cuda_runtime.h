// As much of CUDA as src/lib/cuda uses, on the CPU, so that a C++ compiler can build and run its
// very source. docs/internals/cuda.md says what that shows and what it does not.
//
// It is as unkind as the real one may be. A stream runs nothing until somebody waits for it, and
// then only what the wait depends on. The host faults if it touches device memory, which starts as
// NaN and ends at a guard page. There are two GPUs, and a call on a thread that has no context
// makes one on the first.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <set>

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): NVIDIA's names.
#define CUDART_VERSION 0
#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct dim3 {
  dim3() = default;
  explicit dim3(uint32_t width, uint32_t height = 1) : x(width), y(height) {}
  uint32_t x = 1;
  uint32_t y = 1;
};

// Inside a kernel. Every lane of a warp must make each call that takes a mask.
inline dim3 threadIdx;
inline dim3 blockIdx;
void __syncthreads();
void __syncwarp();
float __shfl_xor_sync(unsigned mask, float value, int lane_mask);
uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector);

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorMemoryAllocation,
  cudaErrorInvalidDevice,
  cudaErrorLaunchFailure,
  cudaErrorInsufficientDriver,
};
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
enum cudaMemoryType { cudaMemoryTypeUnregistered, cudaMemoryTypeHost, cudaMemoryTypeDevice };
enum cudaDeviceAttr {
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrComputeCapabilityMinor,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum { cudaEnableDefault };
enum { cudaStreamNonBlocking = 1, cudaEventDisableTiming };
enum { cudaMemAllocationTypePinned, cudaMemLocationTypeDevice, cudaMemPoolAttrReleaseThreshold };

using cudaStream_t = struct EmulatedStream*;
using cudaEvent_t = struct EmulatedEvent*;
using cudaMemPool_t = struct EmulatedPool*;

struct cudaPointerAttributes {
  cudaMemoryType type;
  int device;
  void* devicePointer;
};
struct cudaMemPoolProps {
  int allocType;
  struct {
    int type;
    int id;
  } location;
};
struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaGetLastError();
cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, int flags, void* status);
cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);

cudaError_t cudaMalloc(void** data, size_t bytes);
cudaError_t cudaFree(void* data);
cudaError_t cudaMallocHost(void** data, size_t bytes);
cudaError_t cudaFreeHost(void* data);
cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* properties);
cudaError_t cudaMemPoolDestroy(cudaMemPool_t pool);
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, int attribute, void* value);
cudaError_t cudaMallocFromPoolAsync(void** data, size_t bytes, cudaMemPool_t pool,
                                    cudaStream_t stream);
cudaError_t cudaFreeAsync(void* data, cudaStream_t stream);
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer);
cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream);
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream);

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags);
cudaError_t cudaEventDestroy(cudaEvent_t event);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t cudaEventSynchronize(cudaEvent_t event);

namespace kvkeep::cuda::emulator {

inline constexpr int64_t kDeviceBytes = int64_t{1} << 30;
inline constexpr int kMaxSharedBytes = 163 * 1024;  // An A100's.

cudaError_t AllowSharedBytes(const void* kernel, int bytes);
cudaError_t Launch(const cudaLaunchConfig_t& config, const void* kernel,
                   std::function<void()> thread);

// While true, every call that waits or gives a stream work fails, as after a kernel's fault.
void SetBroken(bool broken);

// The GPUs on which a call has needed a context, since this was last called.
std::set<int> TakeUsedGpus();

}  // namespace kvkeep::cuda::emulator

template <typename Arguments>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Arguments), cudaFuncAttribute /*only*/, int value) {
  return kvkeep::cuda::emulator::AllowSharedBytes(reinterpret_cast<const void*>(kernel), value);
}

template <typename Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Arguments),
                               const Arguments& arguments) {
  static_assert(sizeof(Arguments) <= 4096);
  return kvkeep::cuda::emulator::Launch(*config, reinterpret_cast<const void*>(kernel),
                                        [=] { kernel(arguments); });
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
