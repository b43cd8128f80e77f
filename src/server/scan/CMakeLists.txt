kvkeep_kernel_library(scan KERNELS scan.cc PUBLIC kvkeep_attention)
