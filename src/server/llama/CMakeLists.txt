find_package(llama QUIET)
if(NOT llama_FOUND)
  message(FATAL_ERROR "The kvkeep program needs llama.cpp, which ./dev installs. "
                      "To build only the library, add -DKVKEEP_BUILD_PROGRAM=OFF.")
endif()
find_package(ICU REQUIRED COMPONENTS uc)

kvkeep_library(llama
  PUBLIC kvkeep_base kvkeep_layout
  PRIVATE kvkeep_json kvkeep_matmul kvkeep_scan kvkeep::xxhash llama ICU::uc Threads::Threads ${CMAKE_DL_LIBS})

# Where a llama.cpp that loads its back ends at run time has installed them.
set(backend_dir ${LLAMA_BIN_DIR})
if(GGML_BACKEND_DIR)
  set(backend_dir ${GGML_BACKEND_DIR})
endif()
target_compile_definitions(kvkeep_llama PRIVATE KVKEEP_GGML_BACKEND_DIR="${backend_dir}")

if(NOT LLAMA_SHARED_LIB)
  # These are looked up by name, as they must be where the CPU back end is loaded at run time.
  target_link_options(kvkeep_llama INTERFACE
    "LINKER:--export-dynamic-symbol=ggml_get_type_traits_cpu"
    "LINKER:--export-dynamic-symbol=ggml_graph_plan"
    "LINKER:--export-dynamic-symbol=ggml_graph_compute")
endif()
