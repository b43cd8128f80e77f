kvkeep_test(server
  SOURCES generation_test.cc http_server_test.cc json_test.cc origin_policy_test.cc
          word_memos_test.cc worker_pool_test.cc
  LIBRARIES kvkeep_fakes kvkeep_server)
add_dependencies(server_test test_models)
set_property(SOURCE generation_test.cc PROPERTY COMPILE_DEFINITIONS
  KVKEEP_TEST_MODELS="${PROJECT_BINARY_DIR}/models")

kvkeep_test(gate SOURCES gate_test.cc LIBRARIES kvkeep_gate)

# For tests/e2e/test_tools.py.
add_executable(scripted_server scripted_server.cc)
kvkeep_set_flags(scripted_server)
target_link_libraries(scripted_server PRIVATE kvkeep_fakes kvkeep_server)
