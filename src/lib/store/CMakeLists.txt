add_subdirectory(disk)
add_subdirectory(remote)

kvkeep_library(store
  PUBLIC kvkeep_cache kvkeep_memory kvkeep_disk_store kvkeep_remote_store Threads::Threads
  PRIVATE kvkeep::xxhash)
