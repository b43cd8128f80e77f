kvkeep_kernel_library(matmul
  KERNELS product.cc product_blocks.cc product_float.cc product_k_quants.cc rows.cc
  PUBLIC kvkeep_attention)
