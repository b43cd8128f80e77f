# Helpers that give every target the same flags.

file(CONFIGURE OUTPUT empty.cc CONTENT "")

function(kvkeep_set_flags target)
  # No implicit fused multiply-add: whether the compiler fuses depends on inlining and unrolling,
  # which would make results depend on the batch shape.
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wno-sign-compare
                         -Wno-missing-field-initializers -ffp-contract=off)
  target_include_directories(${target} PUBLIC ${PROJECT_SOURCE_DIR}/include
                             ${PROJECT_SOURCE_DIR}/src)
endfunction()

# Makes `target` start from the headers that cmake/Precompile.cmake compiled as `headers`, if any.
function(kvkeep_use_precompiled target headers)
  if(TARGET ${headers})
    target_precompile_headers(${target} REUSE_FROM ${headers})
    # The flags must be those of the headers, so a program is compiled as a library is.
    set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
    target_compile_options(${target} PRIVATE -fPIC -pthread)
    target_link_libraries(${target} PRIVATE instantiations)
  endif()
endfunction()

# Sets `sources` to the SOURCES that were named, or else to all of this folder and of its FOLDERS.
macro(kvkeep_find_sources)
  set(sources ${arg_SOURCES})
  if(NOT sources)
    list(TRANSFORM arg_FOLDERS APPEND /*.cc)
    file(GLOB sources CONFIGURE_DEPENDS *.cc ${arg_FOLDERS})
  endif()
endmacro()

# kvkeep_library(NAME [SOURCES ...] [FOLDERS ...] [PUBLIC ...] [PRIVATE ...]) makes kvkeep_NAME.
function(kvkeep_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;FOLDERS;PUBLIC;PRIVATE")
  kvkeep_find_sources()
  # A build for one check takes from the default build what that check does not bear on.
  if(name IN_LIST KVKEEP_PREBUILT)
    file(RELATIVE_PATH folder ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_SOURCE_DIR})
    list(PREPEND arg_PUBLIC ${PROJECT_SOURCE_DIR}/build/${folder}/libkvkeep_${name}.a)
    set(sources ${PROJECT_BINARY_DIR}/empty.cc)
  endif()
  add_library(kvkeep_${name} STATIC ${sources})
  kvkeep_set_flags(kvkeep_${name})
  kvkeep_use_precompiled(kvkeep_${name} product_headers)
  target_link_libraries(kvkeep_${name} PUBLIC ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})
endfunction()

# kvkeep_program(NAME SOURCES ... LIBRARIES ...) makes the program NAME.
function(kvkeep_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  kvkeep_set_flags(${name})
  kvkeep_use_precompiled(${name} product_headers)
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES})
endfunction()

# For code that no request waits on: it then compiles in about two thirds of the time.
function(kvkeep_optimise_lightly)
  if(CMAKE_CXX_FLAGS_RELEASE MATCHES "-O[23]")
    foreach(target ${ARGN})
      target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O1>)
      if(TARGET light_headers AND NOT target STREQUAL "light_headers")
        kvkeep_use_precompiled(${target} light_headers)
      endif()
    endforeach()
  endif()
endfunction()

# Tests are mostly GoogleTest's macros, which take longer to optimise than to run.
function(kvkeep_compile_as_test target)
  kvkeep_use_precompiled(${target} test_headers)
  target_compile_options(${target} PRIVATE -O0)
endfunction()

# kvkeep_test(NAME [SOURCES ...] LIBRARIES ...) makes the GoogleTest program NAME_test.
function(kvkeep_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  kvkeep_find_sources()
  add_executable(${name}_test ${sources})
  kvkeep_set_flags(${name}_test)
  kvkeep_compile_as_test(${name}_test)
  target_include_directories(${name}_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name}_test PRIVATE ${arg_LIBRARIES} GTest::gmock_main)
  add_test(NAME ${name} COMMAND ${name}_test)
  # An engine with no state folder of its own would use the user's.
  set_tests_properties(${name} PROPERTIES
    TIMEOUT 600
    ENVIRONMENT "KVKEEP_HOME=${CMAKE_CURRENT_BINARY_DIR}/${name}_home;XDG_STATE_HOME=")
endfunction()
