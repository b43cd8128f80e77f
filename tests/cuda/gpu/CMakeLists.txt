# The CUDA checks and benchmark alone, for a machine that has only nvcc, its host compiler and CMake.
# run.py builds and runs this.
cmake_minimum_required(VERSION 3.25)
project(kvkeep_gpu LANGUAGES CXX)

cmake_path(SET PROJECT_SOURCE_DIR NORMALIZE ${CMAKE_CURRENT_SOURCE_DIR}/../../..)
set(CMAKE_BUILD_TYPE Release)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_UNITY_BUILD ON)
set(KVKEEP_CUDA ON CACHE STRING "")

find_package(Threads REQUIRED)
include(${PROJECT_SOURCE_DIR}/cmake/Targets.cmake)
include(${PROJECT_SOURCE_DIR}/cmake/Cuda.cmake)

kvkeep_library(base SOURCES ${PROJECT_SOURCE_DIR}/src/lib/base/check.cc)
add_subdirectory(${PROJECT_SOURCE_DIR}/src/lib/cuda cuda)
include(${PROJECT_SOURCE_DIR}/tests/lib/cuda/GpuPrograms.cmake)
