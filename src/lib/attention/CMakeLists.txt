# Highway, less the instruction sets that would add only compile time, and those whose vectors have
# no fixed size. That leaves SSE2, AVX2, AVX-512 with and without VNNI, and NEON without AES.
add_library(kvkeep_highway INTERFACE)
target_link_libraries(kvkeep_highway INTERFACE hwy::hwy)
set(skipped_targets HWY_SSSE3 HWY_SSE4 HWY_AVX3_ZEN4 HWY_AVX3_SPR HWY_AVX10_2
  HWY_NEON HWY_NEON_BF16 HWY_ALL_SVE HWY_RVV)
if(hwy_VERSION AND hwy_VERSION VERSION_LESS 1.3)
  # It does not know all of those names. And it may lack SSE2, whose place SSSE3 then takes.
  set(skipped_targets HWY_SSE4 HWY_SVE HWY_SVE2 HWY_SVE_256 HWY_SVE2_128 HWY_RVV)
  if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
    target_compile_options(kvkeep_highway INTERFACE -mssse3)
  endif()
endif()
option(KVKEEP_AVX512 "Compile the kernels for AVX-512 too" ON)
if(NOT KVKEEP_AVX512)
  list(APPEND skipped_targets HWY_AVX3 HWY_AVX3_DL)
endif()
list(JOIN skipped_targets "|" skipped_targets)
target_compile_definitions(kvkeep_highway INTERFACE "HWY_DISABLED_TARGETS=(${skipped_targets})")

# kvkeep_kernel_library(NAME KERNELS ... PUBLIC ...). Highway includes each of the KERNELS again for
# each instruction set, so those cannot share a batch.
function(kvkeep_kernel_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "KERNELS;PUBLIC")
  kvkeep_library(${name} PUBLIC ${arg_PUBLIC} PRIVATE kvkeep_highway)
  # Unoptimised or instrumented, they would be too slow to test anything else with.
  target_compile_options(kvkeep_${name} PRIVATE -O2 -fno-sanitize=thread)
  set_target_properties(kvkeep_${name} PROPERTIES DISABLE_PRECOMPILE_HEADERS ON)
  set_source_files_properties(${arg_KERNELS} PROPERTIES
    SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS -fno-sanitize=all)
endfunction()

kvkeep_kernel_library(attention
  KERNELS attention.cc numerics.cc paged_kv.cc
  PUBLIC kvkeep_layout kvkeep_memory kvkeep_team)
# The codecs are plain loops, shared with CUDA, which g++ vectorises only with these. No bit changes.
set_property(SOURCE paged_kv.cc APPEND PROPERTY COMPILE_OPTIONS
  "$<$<CXX_COMPILER_ID:GNU>:-fvect-cost-model=dynamic;-funswitch-loops;-fno-trapping-math>")
