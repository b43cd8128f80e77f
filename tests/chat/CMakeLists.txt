kvkeep_test(chat SOURCES chat_template_test.cc reply_text_test.cc LIBRARIES kvkeep_chat)
target_sources(chat_test PRIVATE json_repair_test.cc reply_parser_test.cc schema_grammar_test.cc
               idle_thread_test.cc token_search_test.cc)
add_dependencies(chat_test test_models)
target_compile_definitions(chat_test PRIVATE KVKEEP_TEST_MODELS="${PROJECT_BINARY_DIR}/models")
