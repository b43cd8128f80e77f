add_subdirectory(disk)
add_subdirectory(remote)

kvkeep_test(tiers
  SOURCES erasure_ledger_test.cc pages_test.cc ram_store_test.cc state_directory_test.cc
  LIBRARIES kvkeep_tiers)
