kvkeep_library(memory PUBLIC kvkeep_base)
