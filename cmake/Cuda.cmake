# Sets KVKEEP_HAS_CUDA, and compiles kernels with nvcc.
#
# CMake's own CUDA language is not used: every project that links kvkeep would have to enable it.

set(kvkeep_cuda_wish AUTO)
if(DEFINED ENV{KVKEEP_CUDA})
  set(kvkeep_cuda_wish "$ENV{KVKEEP_CUDA}")
endif()
set(KVKEEP_CUDA "${kvkeep_cuda_wish}" CACHE STRING
    "Build the CUDA kernels: AUTO (if nvcc works), ON or OFF")
set(KVKEEP_CUDA_ARCHITECTURES "80;90" CACHE STRING "Compute capabilities to compile for, rising")

set(KVKEEP_HAS_CUDA OFF)
string(TOUPPER "${KVKEEP_CUDA}" kvkeep_cuda_wish)
if(NOT kvkeep_cuda_wish)
  return()
endif()

find_package(CUDAToolkit 12 QUIET GLOBAL)
set(kvkeep_nvcc "${CUDAToolkit_NVCC_EXECUTABLE}" -ccbin "${CMAKE_CXX_COMPILER}" -std=c++20)

set(problem "no CUDA toolkit of version 12 or later was found")
set(severity STATUS)
if(CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE AND TARGET CUDA::cudart_static)
  # nvcc rejects many host compilers and C libraries, and only trying it tells.
  if(NOT KVKEEP_WORKING_NVCC STREQUAL kvkeep_nvcc)
    file(WRITE ${PROJECT_BINARY_DIR}/nvcc_probe.cu "#include <bit>\n#include <span>\n")
    execute_process(COMMAND ${kvkeep_nvcc} -c nvcc_probe.cu WORKING_DIRECTORY ${PROJECT_BINARY_DIR}
      RESULT_VARIABLE failed OUTPUT_VARIABLE output ERROR_VARIABLE output)
    set(problem "nvcc does not work with ${CMAKE_CXX_COMPILER}:\n${output}")
    set(severity WARNING)
    if(NOT failed)
      set(KVKEEP_WORKING_NVCC "${kvkeep_nvcc}" CACHE INTERNAL "")
    endif()
  endif()
  string(COMPARE EQUAL "${KVKEEP_WORKING_NVCC}" "${kvkeep_nvcc}" KVKEEP_HAS_CUDA)
endif()
if(NOT KVKEEP_HAS_CUDA AND kvkeep_cuda_wish STREQUAL "AUTO")
  message(${severity} "kvkeep is built without CUDA: ${problem}")
elseif(NOT KVKEEP_HAS_CUDA)
  message(FATAL_ERROR "KVKEEP_CUDA is ${KVKEEP_CUDA}, but ${problem}")
endif()

# Nothing is fused but what the source fuses, so stored bytes are the CPU's.
list(APPEND kvkeep_nvcc -O2 --expt-relaxed-constexpr -fmad=false -Xcompiler=-fPIC
  -Xptxas=--warn-on-spills,--warn-on-local-memory-usage
  "-I${PROJECT_SOURCE_DIR}/include" "-I${PROJECT_SOURCE_DIR}/src")
if(KVKEEP_BUILD_TESTS)
  # A kernel that spills registers fails our build, but only slows a user's.
  list(APPEND kvkeep_nvcc -Xptxas=--warning-as-error -Werror=all-warnings)
endif()
foreach(architecture IN LISTS KVKEEP_CUDA_ARCHITECTURES)
  list(APPEND kvkeep_nvcc -gencode=arch=compute_${architecture},code=sm_${architecture})
endforeach()
# Later GPUs compile this when they load it.
list(GET KVKEEP_CUDA_ARCHITECTURES -1 architecture)
list(APPEND kvkeep_nvcc -gencode=arch=compute_${architecture},code=compute_${architecture})

# kvkeep_cuda_sources(TARGET FILES...) adds .cu files to a target of this folder.
function(kvkeep_cuda_sources target)
  foreach(source IN LISTS ARGN)
    set(object ${CMAKE_CURRENT_BINARY_DIR}/${source}.o)
    add_custom_command(OUTPUT ${object}
      COMMAND ${kvkeep_nvcc} -MD -MF ${object}.d -c ${CMAKE_CURRENT_SOURCE_DIR}/${source} -o ${object}
      DEPENDS ${source} DEPFILE ${object}.d COMMENT "Compiling ${source}" VERBATIM)
    target_sources(${target} PRIVATE ${object})
  endforeach()
endfunction()
