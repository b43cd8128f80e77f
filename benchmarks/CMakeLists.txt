find_package(benchmark REQUIRED)

add_executable(disk_benchmark disk_benchmark.cc)
kvkeep_set_flags(disk_benchmark)
target_link_libraries(disk_benchmark PRIVATE kvkeep_disk_store kvkeep_memory)

add_executable(pool_benchmark pool_benchmark.cc)
kvkeep_set_flags(pool_benchmark)
target_link_libraries(pool_benchmark PRIVATE kvkeep_cache)

if(KVKEEP_BUILD_PROGRAM)
  add_executable(kernels_benchmark kernels_benchmark.cc machine_limits.cc)
  kvkeep_set_flags(kernels_benchmark)
  target_include_directories(kernels_benchmark PRIVATE ${PROJECT_SOURCE_DIR}/tests .)
  target_link_libraries(kernels_benchmark PRIVATE kvkeep_matmul kvkeep_highway benchmark::benchmark)

  add_executable(overheads_benchmark overheads_benchmark.cc)
  kvkeep_set_flags(overheads_benchmark)
  target_link_libraries(overheads_benchmark PRIVATE kvkeep_engine kvkeep_llama)
endif()
