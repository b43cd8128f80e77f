kvkeep_test(kernels
  SOURCES attention_test.cc kv_codec_test.cc logits_test.cc paged_model.cc product_test.cc
          rows_test.cc team_test.cc
  LIBRARIES kvkeep_kernels kvkeep_highway)
# The reference computes in earnest. This follows, and so overrides, the tests' own level.
set_source_files_properties(paged_model.cc PROPERTIES COMPILE_OPTIONS -O1)
