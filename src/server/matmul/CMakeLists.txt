kvkeep_kernel_library(matmul
  KERNELS product.cc product_float.cc product_k_quants.cc product_low_bit.cc product_q8.cc rows.cc
  PUBLIC kvkeep_attention)
