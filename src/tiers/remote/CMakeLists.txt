kvkeep_library(remote_store
  SOURCES batch.cc command.cc connection.cc connection_pool.cc format.cc key_scan.cc
          limit_enforcer.cc node_info.cc owner_eraser.cc persistence.cc quota_index.cc
          remote_store.cc reply.cc resolver.cc slot_map.cc url.cc
  PUBLIC kvkeep_base
  PRIVATE kvkeep::hiredis Threads::Threads)
