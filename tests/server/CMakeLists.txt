kvkeep_test(server
  SOURCES generation_test.cc http_server_test.cc json_test.cc word_memos_test.cc
  LIBRARIES kvkeep_fakes kvkeep_server)
add_dependencies(server_test test_models)
set_property(SOURCE generation_test.cc PROPERTY COMPILE_DEFINITIONS
  KVKEEP_TEST_MODELS="${PROJECT_BINARY_DIR}/models")

kvkeep_test(gate SOURCES gate_test.cc LIBRARIES kvkeep_gate)
