// The kernels' very source, for a C++ compiler.
#include "cuda/append.cu"
#include "cuda/attention.cu"
#include "cuda/block_copy.cu"
