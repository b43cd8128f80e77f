kvkeep_test(attention LIBRARIES kvkeep_attention kvkeep_highway)
# The reference computes in earnest. This follows, and so overrides, the tests' own level.
set_source_files_properties(paged_model.cc PROPERTIES COMPILE_OPTIONS -O1 SKIP_PRECOMPILE_HEADERS ON)
set_tests_properties(attention PROPERTIES PROCESSORS 2) # Its kernels run on two threads.
