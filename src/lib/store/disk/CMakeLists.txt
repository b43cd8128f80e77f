kvkeep_library(disk_store
  PUBLIC kvkeep_policy
  PRIVATE kvkeep_memory kvkeep::xxhash)
