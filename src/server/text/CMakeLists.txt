find_path(ICU_INCLUDE_DIR unicode/utf8.h REQUIRED) # Only its macros, so there is nothing to link.

kvkeep_library(text PUBLIC kvkeep_json kvkeep_llama)
target_include_directories(kvkeep_text SYSTEM PRIVATE ${ICU_INCLUDE_DIR})
