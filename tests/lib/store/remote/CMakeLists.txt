find_program(VALKEY_SERVER valkey-server REQUIRED)

kvkeep_library(valkey_server
  SOURCES blocks.cc mock_server.cc valkey_server.cc
  PUBLIC kvkeep_remote_store kvkeep::hiredis GTest::gtest)
kvkeep_compile_as_test(kvkeep_valkey_server)
target_compile_definitions(kvkeep_valkey_server PRIVATE KVKEEP_VALKEY_SERVER="${VALKEY_SERVER}")
target_include_directories(kvkeep_valkey_server PUBLIC ${PROJECT_SOURCE_DIR}/tests)

kvkeep_test(remote_store
  SOURCES cluster_test.cc fault_test.cc limits_test.cc persistence_test.cc protocol_test.cc
          remote_store_test.cc
  LIBRARIES kvkeep_valkey_server)
target_compile_definitions(remote_store_test
  PRIVATE KVKEEP_REMOTE_FORMAT_PAGE="${PROJECT_SOURCE_DIR}/docs/internals/remote-tier.md")
