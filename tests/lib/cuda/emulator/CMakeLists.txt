# src/lib/cuda and the checks' helpers, built for the CPU against the emulator.
find_package(Boost CONFIG REQUIRED COMPONENTS context)

file(GLOB host_sources ${PROJECT_SOURCE_DIR}/src/lib/cuda/*.cc)
kvkeep_library(emulated_cuda
  SOURCES kernels.cc ${host_sources} instructions.cc runtime.cc thread_block.cc
          ../check.cc ../gpu_tensor.cc
  PUBLIC kvkeep_base Boost::context Threads::Threads)
# Its headers take the place of CUDA's and of src/lib/cuda/ptx.cuh.
target_include_directories(kvkeep_emulated_cuda BEFORE PUBLIC .)
target_compile_options(kvkeep_emulated_cuda PUBLIC -Wno-unknown-pragmas -fno-strict-aliasing)
set_source_files_properties(kernels.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
set_target_properties(kvkeep_emulated_cuda PROPERTIES UNITY_BUILD_BATCH_SIZE 0 DISABLE_PRECOMPILE_HEADERS ON)
