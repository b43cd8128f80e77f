add_subdirectory(disk)
add_subdirectory(remote)

kvkeep_test(store LIBRARIES kvkeep_store)
