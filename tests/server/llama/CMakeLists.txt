kvkeep_library(llama_support SOURCES test_models.cc PUBLIC kvkeep_fakes kvkeep_llama llama)
add_dependencies(kvkeep_llama_support test_models)
target_compile_definitions(kvkeep_llama_support PUBLIC
  KVKEEP_TEST_MODELS="${PROJECT_BINARY_DIR}/models"
  KVKEEP_TEST_SCRATCH="${CMAKE_CURRENT_BINARY_DIR}/scratch")

file(GLOB tests CONFIGURE_DEPENDS *_test.cc)
kvkeep_test(llama SOURCES ${tests} LIBRARIES kvkeep_llama_support kvkeep_matmul kvkeep_highway)

# The symbols of the kernels that load_check_test.cc wraps.
set(multiply _ZN6kvkeep7kernels8MultiplyERKNS0_7ProductESt4spanISt4byteLm18446744073709551615EERNS0_4TeamE)
set(attend _ZN6kvkeep7kernels6AttendERKNS0_9AttentionESt4spanISt4byteLm18446744073709551615EERNS0_4TeamE)
set(norm _ZN6kvkeep7kernels7RmsNormEPKflfPf)
set(convolve _ZN6kvkeep7kernels8ConvolveERKNS0_11ConvolutionERNS0_4TeamE)
set(scan _ZN6kvkeep7kernels4ScanERKNS0_13SelectiveScanERNS0_4TeamE)
set(delta _ZN6kvkeep7kernels4ScanERKNS0_9DeltaRuleERNS0_4TeamE)
target_link_options(llama_test PRIVATE
  "LINKER:--wrap=${multiply},--wrap=${attend},--wrap=${norm}"
  "LINKER:--wrap=${convolve},--wrap=${scan},--wrap=${delta}")
target_compile_definitions(llama_test PRIVATE
  KVKEEP_MULTIPLY="${multiply}"
  KVKEEP_ATTEND="${attend}"
  KVKEEP_NORM="${norm}"
  KVKEEP_CONVOLVE="${convolve}"
  KVKEEP_SCAN="${scan}"
  KVKEEP_DELTA="${delta}")
set_tests_properties(llama PROPERTIES PROCESSORS 2) # Its kernels run on two threads.
