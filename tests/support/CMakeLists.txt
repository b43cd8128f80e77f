
# Small models with random weights, as models/NAME.gguf in the build folder.
if(KVKEEP_BUILD_PROGRAM)
  find_package(Python3 REQUIRED COMPONENTS Interpreter)
  set(models ${PROJECT_BINARY_DIR}/models)
  add_custom_command(OUTPUT ${models}/complete
    COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/make_models.py ${models}
    COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/make_hybrids.py ${models}
    COMMAND ${CMAKE_COMMAND} -E touch ${models}/complete
    DEPENDS make_models.py make_hybrids.py
    COMMENT "Generating test models")
  add_custom_target(test_models ALL DEPENDS ${models}/complete)
endif()

kvkeep_library(fakes
  SOURCES checked_decoders.cc fake_engine.cc fake_executor.cc fake_io.cc fake_state.cc fake_store.cc
  PUBLIC kvkeep_engine GTest::gtest)
target_include_directories(kvkeep_fakes PUBLIC ${PROJECT_SOURCE_DIR}/tests)
