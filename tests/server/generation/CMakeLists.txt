find_package(Boost 1.81 CONFIG REQUIRED)

kvkeep_test(generation LIBRARIES kvkeep_api kvkeep_fakes Boost::headers)
add_dependencies(generation_test test_models)
target_compile_definitions(generation_test PRIVATE KVKEEP_TEST_MODELS="${PROJECT_BINARY_DIR}/models")
