// Memory, streams and events. One mutex covers them all, and kernels run under it.
#include <cuda.h>
#include <cuda_runtime.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "lib/base/check.h"
#include "thread_block.h"

struct EmulatedStream {
  std::deque<std::function<void()>> waiting;
  int64_t done = 0;

  int64_t given() const { return done + std::ssize(waiting); }

  void RunTo(int64_t count) {
    for (; done < count; ++done, waiting.pop_front()) waiting.front()();
  }
};

struct EmulatedEvent {
  EmulatedStream* stream = nullptr;
  int64_t count = 0;

  void Await() const {
    if (stream != nullptr) stream->RunTo(count);
  }
};

struct EmulatedPool {};

struct EmulatedContext {
  int device;
};

namespace {

constexpr size_t kAlignmentBytes = 256;
constexpr size_t kDefaultSharedBytes = size_t{48} << 10;

struct Allocation {
  std::span<std::byte> pages;  // A guard page follows.
  size_t bytes;
  bool pinned;
  int device;
};

std::mutex mutex;
bool broken = false;
std::deque<EmulatedStream> streams(1);  // The first is the default. None is ever removed.
std::map<const std::byte*, Allocation> allocations;
std::map<const void*, size_t> allowed_shared_bytes;
std::array<EmulatedContext, 2> contexts = {{{0}, {1}}};
std::set<int> used_gpus;
thread_local EmulatedContext* current_context = nullptr;

bool HasGpu(int device) { return device >= 0 && device < std::ssize(contexts); }

// Begins a call of the runtime.
std::unique_lock<std::mutex> EnterContext() {
  std::unique_lock lock(mutex);
  if (current_context == nullptr) current_context = contexts.data();
  used_gpus.insert(current_context->device);
  return lock;
}

EmulatedStream& StreamOf(cudaStream_t stream) { return stream != nullptr ? *stream : streams[0]; }

const Allocation* Find(const void* data, size_t bytes) {
  const auto* first = static_cast<const std::byte*>(data);
  auto found = allocations.upper_bound(first);
  if (found == allocations.begin()) return nullptr;
  --found;
  return first + bytes <= found->first + found->second.bytes ? &found->second : nullptr;
}

bool IsOnDevice(const void* data, size_t bytes) {
  const Allocation* allocation = Find(data, bytes);
  return allocation != nullptr && !allocation->pinned;
}

void ProtectDevice(int access) {
  for (const auto& [data, allocation] : allocations) {
    if (!allocation.pinned) mprotect(allocation.pages.data(), allocation.pages.size(), access);
  }
}

cudaError_t Give(cudaStream_t stream, std::function<void()> work) {
  if (broken) return cudaErrorLaunchFailure;
  StreamOf(stream).waiting.push_back(std::move(work));
  return cudaSuccess;
}

cudaError_t Await(const EmulatedEvent& event) {
  ProtectDevice(PROT_READ | PROT_WRITE);
  event.Await();
  ProtectDevice(PROT_NONE);
  return broken ? cudaErrorLaunchFailure : cudaSuccess;
}

EmulatedEvent EndOf(cudaStream_t stream) { return {&StreamOf(stream), StreamOf(stream).given()}; }

cudaError_t Allocate(void** data, size_t bytes, bool pinned) {
  const std::unique_lock lock = EnterContext();
  if (bytes > kvkeep::cuda::emulator::kDeviceBytes) return cudaErrorMemoryAllocation;
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const size_t mapped = (bytes + page - 1) / page * page;
  auto* start = static_cast<std::byte*>(
      mmap(nullptr, mapped + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  KVKEEP_CHECK(start != MAP_FAILED);
  std::fill_n(start, mapped, std::byte{0xff});
  mprotect(pinned ? start + mapped : start, pinned ? page : mapped + page, PROT_NONE);
  std::byte* first = start + (mapped - bytes) / kAlignmentBytes * kAlignmentBytes;
  allocations[first] = {{start, mapped}, bytes, pinned, current_context->device};
  *data = first;
  return cudaSuccess;
}

// The addresses are never used again, so a later access faults.
void Unmap(void* data) {
  const std::span<std::byte> pages = allocations.at(static_cast<std::byte*>(data)).pages;
  madvise(pages.data(), pages.size(), MADV_DONTNEED);
  mprotect(pages.data(), pages.size(), PROT_NONE);
  allocations.erase(static_cast<std::byte*>(data));
}

}  // namespace

namespace kvkeep::cuda::emulator {

cudaError_t AllowSharedBytes(const void* kernel, int bytes) {
  const std::unique_lock lock = EnterContext();
  if (bytes > kMaxSharedBytes) return cudaErrorInvalidValue;
  allowed_shared_bytes[kernel] = bytes;
  return cudaSuccess;
}

cudaError_t Launch(const cudaLaunchConfig_t& config, const void* kernel,
                   std::function<void()> thread) {
  const std::unique_lock lock = EnterContext();
  const size_t allowed = allowed_shared_bytes.emplace(kernel, kDefaultSharedBytes).first->second;
  if (config.dynamicSmemBytes > allowed || config.gridDim.x == 0 || config.gridDim.y == 0 ||
      config.gridDim.y > 65535) {
    return cudaErrorInvalidValue;
  }
  return Give(config.stream, [config, thread = std::move(thread)] { RunGrid(config, thread); });
}

void SetBroken(bool is_broken) {
  const std::scoped_lock lock(mutex);
  broken = is_broken;
}

std::set<int> TakeUsedGpus() {
  const std::scoped_lock lock(mutex);
  return std::exchange(used_gpus, {});
}

}  // namespace kvkeep::cuda::emulator

const char* cudaGetErrorString(cudaError_t error) {
  constexpr const char* kMessages[] = {"no error",
                                       "invalid argument",
                                       "out of memory",
                                       "invalid device ordinal",
                                       "unspecified launch failure",
                                       "insufficient driver"};
  return kMessages[error];
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return HasGpu(ordinal) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  const std::scoped_lock lock(mutex);
  *context = &contexts.at(device);
  used_gpus.insert(device);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = current_context;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  current_context = context;
  return CUDA_SUCCESS;
}

cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, int /*flags*/,
                                    void* /*status*/) {
  const std::map<std::string_view, void*> functions = {
      {"cuDeviceGet", reinterpret_cast<void*>(cuDeviceGet)},
      {"cuDevicePrimaryCtxRetain", reinterpret_cast<void*>(cuDevicePrimaryCtxRetain)},
      {"cuCtxGetCurrent", reinterpret_cast<void*>(cuCtxGetCurrent)},
      {"cuCtxSetCurrent", reinterpret_cast<void*>(cuCtxSetCurrent)}};
  *function = functions.at(name);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = contexts.size();
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_context != nullptr ? current_context->device : 0;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (!HasGpu(device)) return cudaErrorInvalidDevice;
  cuDevicePrimaryCtxRetain(&current_context, device);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  constexpr int kValues[] = {8, 0, kvkeep::cuda::emulator::kMaxSharedBytes};
  *value = kValues[attribute];
  return HasGpu(device) ? cudaSuccess : cudaErrorInvalidDevice;
}

cudaError_t cudaMalloc(void** data, size_t bytes) { return Allocate(data, bytes, false); }

cudaError_t cudaMallocHost(void** data, size_t bytes) { return Allocate(data, bytes, true); }

// The real one usually waits for the device, but does not promise to.
cudaError_t cudaFree(void* data) {
  const std::unique_lock lock = EnterContext();
  Unmap(data);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* data) { return cudaFree(data); }

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* /*properties*/) {
  const std::unique_lock lock = EnterContext();
  *pool = new EmulatedPool;
  return cudaSuccess;
}

cudaError_t cudaMemPoolDestroy(cudaMemPool_t pool) {
  const std::unique_lock lock = EnterContext();
  delete pool;
  return cudaSuccess;
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t /*pool*/, int /*attribute*/, void* /*value*/) {
  return cudaSuccess;
}

cudaError_t cudaMallocFromPoolAsync(void** data, size_t bytes, cudaMemPool_t /*pool*/,
                                    cudaStream_t /*stream*/) {
  return cudaMalloc(data, bytes);
}

cudaError_t cudaFreeAsync(void* data, cudaStream_t stream) {
  const std::unique_lock lock = EnterContext();
  return Give(stream, [data] { Unmap(data); });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  const std::unique_lock lock = EnterContext();
  const Allocation* allocation = Find(pointer, 1);
  *attributes = {};
  if (allocation != nullptr) {
    attributes->type = allocation->pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = allocation->device;
    attributes->devicePointer = const_cast<void*>(pointer);
  }
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream) {
  const std::unique_lock lock = EnterContext();
  KVKEEP_CHECK(IsOnDevice(data, bytes));
  return Give(stream, [=] { std::memset(data, value, bytes); });
}

// Memory that is not pinned is read before the call returns, or written before it does.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  const std::unique_lock lock = EnterContext();
  const bool upload = kind == cudaMemcpyHostToDevice;
  KVKEEP_CHECK(IsOnDevice(to, bytes) == upload && IsOnDevice(from, bytes) != upload);
  const bool pinned = Find(upload ? from : to, bytes) != nullptr;
  if (upload && !pinned) {
    const auto* first = static_cast<const std::byte*>(from);
    return Give(stream, [to, staged = std::vector(first, first + bytes)] {
      std::ranges::copy(staged, static_cast<std::byte*>(to));
    });
  }
  const cudaError_t result = Give(stream, [=] { std::memcpy(to, from, bytes); });
  return pinned ? result : Await(EndOf(stream));
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  const std::unique_lock lock = EnterContext();
  KVKEEP_CHECK(flags == cudaStreamNonBlocking);
  *stream = &streams.emplace_back();
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t /*stream*/) {
  const std::unique_lock lock = EnterContext();
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const std::unique_lock lock = EnterContext();
  return Await(EndOf(stream));
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  const std::unique_lock lock = EnterContext();
  return Give(stream, [recorded = *event] { recorded.Await(); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  const std::unique_lock lock = EnterContext();
  *event = new EmulatedEvent;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  const std::unique_lock lock = EnterContext();
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const std::unique_lock lock = EnterContext();
  *event = EndOf(stream);
  return broken ? cudaErrorLaunchFailure : cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  const std::unique_lock lock = EnterContext();
  return Await(*event);
}
