find_package(llama REQUIRED)

kvkeep_test(llama
  SOURCES agreement_test.cc exactness_test.cc file_digest_test.cc latent_test.cc load_check_test.cc
          logit_rows_test.cc model_test.cc packed_types_test.cc quantised_test.cc
          recorded_logits_test.cc sampler_test.cc softmax_test.cc test_models.cc
          vocabulary_test.cc
          word_tokenizer_test.cc block_rating_test.cc resume_points_test.cc
  LIBRARIES kvkeep_chat kvkeep_llama kvkeep_fakes kvkeep_kernels kvkeep_highway llama)
add_dependencies(llama_test test_models)

# The symbols of kernels::Multiply, Attend and RmsNorm, which load_check_test.cc wraps.
set(multiply _ZN6kvkeep7kernels8MultiplyERKNS0_7ProductESt4spanISt4byteLm18446744073709551615EENS0_6WorkerE)
set(attend _ZN6kvkeep7kernels6AttendERKNS0_9AttentionESt4spanISt4byteLm18446744073709551615EENS0_6WorkerE)
set(norm _ZN6kvkeep7kernels7RmsNormEPKflfPf)
target_link_options(llama_test PRIVATE "LINKER:--wrap=${multiply},--wrap=${attend},--wrap=${norm}")
target_compile_definitions(llama_test PRIVATE
  KVKEEP_MULTIPLY="${multiply}"
  KVKEEP_ATTEND="${attend}"
  KVKEEP_NORM="${norm}"
  KVKEEP_TEST_MODELS="${PROJECT_BINARY_DIR}/models"
  KVKEEP_TEST_SCRATCH="${CMAKE_CURRENT_BINARY_DIR}/scratch")
