// The kernels' very source, for a C++ compiler.
#include "lib/cuda/append.cu"
#include "lib/cuda/attention.cu"
#include "lib/cuda/block_copy.cu"
