kvkeep_library(disk_store
  SOURCES catalog.cc data_files.cc disk_store.cc file.cc folder.cc index_file.cc record.cc
          secret_files.cc space.cc volume.cc volume_load.cc
  PUBLIC kvkeep_base
  PRIVATE kvkeep_memory kvkeep::xxhash)
