kvkeep_library(layout SOURCES kv_format.cc layout.cc PUBLIC kvkeep_base)
