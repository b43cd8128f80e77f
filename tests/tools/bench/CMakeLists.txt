kvkeep_test(bench LIBRARIES kvkeep_bench)
set_property(SOURCE run_file_test.cc PROPERTY COMPILE_DEFINITIONS
  KVKEEP_SAVED_RUN="${CMAKE_CURRENT_SOURCE_DIR}/run_v1.json")
