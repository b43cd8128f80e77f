kvkeep_library(layout PUBLIC kvkeep_base)
