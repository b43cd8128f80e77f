# The programs that need a GPU. Both the main build and tests/cuda/gpu include this.
set(here ${CMAKE_CURRENT_LIST_DIR})
kvkeep_library(cuda_support
  SOURCES ${here}/check.cc ${here}/gpu_tensor.cc ${here}/test_pool.cc
  PUBLIC kvkeep_cuda Threads::Threads)

add_executable(cuda_checks
  ${here}/arena_checks.cc ${here}/kernel_checks.cc ${here}/main.cc ${here}/reference.cc)
add_executable(cuda_benchmark ${PROJECT_SOURCE_DIR}/tests/cuda/gpu/benchmark.cc)
foreach(program cuda_checks cuda_benchmark)
  kvkeep_set_flags(${program})
  target_include_directories(${program} PRIVATE ${here})
  target_link_libraries(${program} PRIVATE kvkeep_cuda_support)
endforeach()
