// The types of the driver's functions that src/lib/cuda looks up.
#pragma once

// NOLINTBEGIN(readability-identifier-naming): NVIDIA's names.
enum CUresult { CUDA_SUCCESS, CUDA_ERROR_INVALID_DEVICE = 3 };
using CUdevice = int;
using CUcontext = struct EmulatedContext*;

CUresult cuDeviceGet(CUdevice* device, int ordinal);
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device);
CUresult cuCtxGetCurrent(CUcontext* context);
CUresult cuCtxSetCurrent(CUcontext context);
// NOLINTEND(readability-identifier-naming)
