# Needs only the standard library and the CUDA toolkit, so that tests/cuda/gpu can build it alone.
kvkeep_library(cuda PUBLIC kvkeep_base CUDA::cudart_static)
kvkeep_cuda_sources(kvkeep_cuda append.cu attention.cu block_copy.cu)
