kvkeep_test(engine
  SOURCES admission_test.cc branches_test.cc disk_tier_test.cc engine_test.cc erasure_test.cc
          explain_test.cc pressure_test.cc retention_test.cc reuse_test.cc tier_faults_test.cc tiers_test.cc
          bounded_test.cc history_limits_test.cc overflow_test.cc quantised_test.cc spans_test.cc
          checkpoints_test.cc state_pressure_test.cc state_tiers_test.cc prompt_scores_test.cc
          evicted_bytes_test.cc full_disk_test.cc drafts_test.cc prefault_test.cc
  LIBRARIES kvkeep_fakes)
target_compile_definitions(engine_test
  PRIVATE KVKEEP_DISK_SAMPLES="${CMAKE_CURRENT_SOURCE_DIR}/disk_samples")

kvkeep_test(threads
  SOURCES threads_test.cc ../paged/paged_threads_test.cc
  LIBRARIES kvkeep_fakes kvkeep_paged kvkeep_valkey_server)

kvkeep_test(shared_library SOURCES shared_library_test.cc LIBRARIES kvkeep_shared)
