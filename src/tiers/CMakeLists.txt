add_subdirectory(disk)
add_subdirectory(remote)

kvkeep_library(tiers
  SOURCES backends.cc cache_key.cc cipher.cc erasure_ledger.cc keyring.cc limit_sweep.cc load.cc
          owner.cc pages.cc ram_store.cc secret_record.cc staging.cc store_eraser.cc
          stored_constants.cc thread_queue.cc tier_link.cc tier_reader.cc tier_writer.cc
  PUBLIC kvkeep_cache kvkeep_memory kvkeep_disk_store kvkeep_remote_store Threads::Threads
  PRIVATE kvkeep::xxhash)
