// Marks code that the CPU and CUDA kernels share.
#pragma once

#ifdef __CUDACC__
#define KVKEEP_HOST_DEVICE __host__ __device__
#else
#define KVKEEP_HOST_DEVICE
#endif
