# Compiles precompiled.h once for each level of optimisation, since the flags must match.

find_package(GTest REQUIRED)

add_library(instantiations STATIC cmake/precompiled.cc)
target_link_libraries(instantiations PUBLIC fmt::fmt nlohmann_json::nlohmann_json)
set_target_properties(instantiations PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

foreach(target product_headers light_headers test_headers)
  add_library(${target} OBJECT ${PROJECT_BINARY_DIR}/empty.cc)
  kvkeep_set_flags(${target})
  target_compile_options(${target} PRIVATE -pthread)
  target_link_libraries(${target} PRIVATE fmt::fmt nlohmann_json::nlohmann_json tl::expected)
  target_precompile_headers(${target} PRIVATE cmake/precompiled.h)
  set_target_properties(${target} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endforeach()
kvkeep_optimise_lightly(light_headers)
target_compile_options(test_headers PRIVATE -O0)
target_link_libraries(test_headers PRIVATE GTest::gmock_main)
target_precompile_headers(test_headers PRIVATE <gmock/gmock.h> <gtest/gtest.h>)
