kvkeep_library(policy PUBLIC kvkeep_base)
