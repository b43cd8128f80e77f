kvkeep_library(cache PUBLIC kvkeep_layout kvkeep_policy)
