find_package(benchmark REQUIRED)

kvkeep_program(disk_benchmark SOURCES disk_benchmark.cc LIBRARIES kvkeep_disk_store kvkeep_memory)

kvkeep_program(pool_benchmark SOURCES pool_benchmark.cc LIBRARIES kvkeep_cache)

kvkeep_program(restore_benchmark SOURCES restore_benchmark.cc LIBRARIES kvkeep_engine)

if(KVKEEP_BUILD_PROGRAM)
  add_executable(kernels_benchmark kernels_benchmark.cc machine_limits.cc)
  kvkeep_set_flags(kernels_benchmark)
  target_include_directories(kernels_benchmark PRIVATE ${PROJECT_SOURCE_DIR}/tests .)
  target_link_libraries(kernels_benchmark
    PRIVATE kvkeep_matmul kvkeep_scan kvkeep_highway benchmark::benchmark)

  kvkeep_program(eviction_benchmark
    SOURCES eviction_baselines.cc eviction_benchmark.cc
    LIBRARIES kvkeep_host kvkeep_replay)

  kvkeep_program(overheads_benchmark
    SOURCES overheads_benchmark.cc
    LIBRARIES kvkeep_engine kvkeep_llama)
endif()
