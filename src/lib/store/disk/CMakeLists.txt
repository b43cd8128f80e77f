kvkeep_library(disk_store
  PUBLIC kvkeep_base
  PRIVATE kvkeep_memory kvkeep::xxhash)
