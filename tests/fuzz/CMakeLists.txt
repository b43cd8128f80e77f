# libFuzzer is clang's. No fuzzer is part of `all`: build `fuzzers` under the asan preset, which
# instruments the libraries for them, and start them with run.sh.
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  return()
endif()

add_custom_target(fuzzers)

# kvkeep_fuzzer(NAME LIBRARY...) makes NAME_fuzzer.
function(kvkeep_fuzzer name)
  kvkeep_program(${name}_fuzzer SOURCES ${name}_fuzzer.cc LIBRARIES ${ARGN})
  set_target_properties(${name}_fuzzer PROPERTIES EXCLUDE_FROM_ALL ON)
  target_include_directories(${name}_fuzzer PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_options(${name}_fuzzer PRIVATE -fsanitize=fuzzer)
  add_dependencies(fuzzers ${name}_fuzzer)
endfunction()

# Objects, since libFuzzer looks for a mutator by a weak name, which pulls nothing from an archive.
add_library(json_mutator OBJECT EXCLUDE_FROM_ALL json_mutator.cc)
kvkeep_set_flags(json_mutator)
kvkeep_use_precompiled(json_mutator product_headers)
target_link_libraries(json_mutator PRIVATE kvkeep_json)

kvkeep_fuzzer(config json_mutator kvkeep_http kvkeep_plan)
kvkeep_fuzzer(disk kvkeep_attention kvkeep_quality kvkeep_store)
kvkeep_fuzzer(reply kvkeep_chat)
kvkeep_fuzzer(schema json_mutator kvkeep_grammar kvkeep_llama)
kvkeep_fuzzer(text kvkeep_gate kvkeep_grammar kvkeep_layout)
kvkeep_fuzzer(trace json_mutator kvkeep_bench kvkeep_replay)
kvkeep_fuzzer(valkey kvkeep_store)

add_dependencies(schema_fuzzer test_models)
target_compile_definitions(schema_fuzzer PRIVATE KVKEEP_TEST_MODELS="${PROJECT_BINARY_DIR}/models")
