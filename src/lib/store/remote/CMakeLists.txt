kvkeep_library(remote_store
  PUBLIC kvkeep_base
  PRIVATE kvkeep::hiredis Threads::Threads)
