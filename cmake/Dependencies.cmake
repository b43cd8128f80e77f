# Finds what the library needs. One error names all that is missing, and the packages that have it.

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
  message(FATAL_ERROR "kvkeep needs g++ 12 or later, not ${CMAKE_CXX_COMPILER_VERSION}. "
                      "Name a newer one in the variable CXX.")
endif()

set(missing_debian "")
set(missing_conda "")

# A target that a parent project has made already is used as it is.
macro(kvkeep_need_package name target debian conda)
  if(NOT TARGET ${target})
    find_package(${name} QUIET)
  endif()
  if(NOT TARGET ${target})
    string(APPEND missing_debian " ${debian}")
    string(APPEND missing_conda " ${conda}")
  endif()
endmacro()

# For libraries that not every system gives a CMake package. Makes the target kvkeep::NAME.
macro(kvkeep_need_library name header debian conda)
  find_path(KVKEEP_${name}_INCLUDE_DIR ${header})
  find_library(KVKEEP_${name}_LIBRARY ${name})
  if(KVKEEP_${name}_INCLUDE_DIR AND KVKEEP_${name}_LIBRARY)
    add_library(kvkeep::${name} UNKNOWN IMPORTED)
    set_target_properties(kvkeep::${name} PROPERTIES
      IMPORTED_LOCATION ${KVKEEP_${name}_LIBRARY}
      INTERFACE_INCLUDE_DIRECTORIES ${KVKEEP_${name}_INCLUDE_DIR})
  else()
    string(APPEND missing_debian " ${debian}")
    string(APPEND missing_conda " ${conda}")
  endif()
endmacro()

find_package(Threads REQUIRED)
kvkeep_need_package(tl-expected tl::expected libexpected-dev cpp-expected)
kvkeep_need_package(fmt fmt::fmt libfmt-dev fmt)
kvkeep_need_package(hwy hwy::hwy libhwy-dev libhwy)
kvkeep_need_package(nlohmann_json nlohmann_json::nlohmann_json nlohmann-json3-dev nlohmann_json)
kvkeep_need_package(OpenSSL OpenSSL::SSL libssl-dev openssl)
kvkeep_need_library(hiredis hiredis/hiredis.h libhiredis-dev libhiredis)
kvkeep_need_library(sodium sodium/crypto_aead_aegis256.h libsodium-dev libsodium)
kvkeep_need_library(xxhash xxhash.h libxxhash-dev xxhash)
if(KVKEEP_BUILD_PYTHON)
  set(python Python COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS Development.SABIModule)
  kvkeep_need_package("${python}" Python::Module python3-dev python)
endif()

if(missing_debian)
  message(FATAL_ERROR "kvkeep needs libraries that were not found. Install them with one of\n"
                      "  sudo apt install${missing_debian}\n"
                      "  conda install -c conda-forge${missing_conda}\n"
                      "or add the folder that has them to CMAKE_PREFIX_PATH. libsodium must be "
                      "1.0.19 or later, which some systems' own packages are not.")
endif()
