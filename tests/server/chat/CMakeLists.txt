kvkeep_test(chat LIBRARIES kvkeep_chat)
add_dependencies(chat_test test_models)
target_compile_definitions(chat_test PRIVATE KVKEEP_TEST_MODELS="${PROJECT_BINARY_DIR}/models"
  KVKEEP_TEST_OWN_TEMPLATES="${PROJECT_SOURCE_DIR}/tests/e2e/templates")
