add_subdirectory(emulator)

add_executable(cuda_emulated_checks
  arena_checks.cc kernel_checks.cc main.cc reference.cc test_pool.cc)
target_link_libraries(cuda_emulated_checks PRIVATE kvkeep_emulated_cuda)
kvkeep_set_flags(cuda_emulated_checks)
add_test(NAME cuda_emulated COMMAND cuda_emulated_checks)

# The device's source comes first, so the linker leaves the library's own alone.
kvkeep_test(cuda_cache
  SOURCES cuda_cache_test.cc unpack_test.cc ${PROJECT_SOURCE_DIR}/src/lib/paged/cuda_device.cc
  LIBRARIES kvkeep_emulated_cuda kvkeep_paged)
target_include_directories(cuda_cache_test BEFORE PRIVATE emulator)

if(KVKEEP_HAS_CUDA)
  include(GpuPrograms.cmake)
  add_test(NAME cuda_on_gpu COMMAND cuda_checks)
  set_tests_properties(cuda_on_gpu PROPERTIES SKIP_RETURN_CODE 77)
endif()
