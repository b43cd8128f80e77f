kvkeep_library(schedule PUBLIC kvkeep_cache)
