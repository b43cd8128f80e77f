find_package(llama QUIET)
if(NOT llama_FOUND)
  message(FATAL_ERROR "The kvkeep program needs llama.cpp, which ./dev installs. "
                      "To build only the library, add -DKVKEEP_BUILD_PROGRAM=OFF.")
endif()
find_package(Threads REQUIRED)

kvkeep_library(llama
  SOURCES block_rating.cc
          calibration_memory.cc claims.cc file_digest.cc rope_settings.cc kv_samples.cc
          llama_executor.cc model.cc model_file.cc model_info.cc
          node_check.cc operations.cc products.cc quantize.cc rope_factors.cc row_operations.cc
          runtime.cc sampler.cc softmax.cc
          step_context.cc survey.cc tensors.cc vocabulary.cc vocabulary_file.cc weight_store.cc
          gguf_header.cc word_tokenizer.cc
          grammar_sampler.cc
          added_keys.cc generation_defaults.cc
  PUBLIC kvkeep_base kvkeep_layout
  PRIVATE kvkeep_json kvkeep_kernels kvkeep::xxhash llama Threads::Threads ${CMAKE_DL_LIBS})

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
    "LINKER:--export-dynamic-symbol=ggml_threadpool_new"
    "LINKER:--export-dynamic-symbol=ggml_threadpool_free")
endif()

find_package(ICU REQUIRED COMPONENTS uc)
target_sources(kvkeep_llama PRIVATE added_tokens.cc text_splitter.cc)
target_link_libraries(kvkeep_llama PRIVATE ICU::uc)
