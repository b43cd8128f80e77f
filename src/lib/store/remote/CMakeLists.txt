kvkeep_library(remote_store
  PUBLIC kvkeep_base kvkeep_tls
  PRIVATE kvkeep::hiredis Threads::Threads)
