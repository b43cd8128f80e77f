kvkeep_library(plan PUBLIC kvkeep_json kvkeep_layout PRIVATE kvkeep_cache)
