kvkeep_library(events PUBLIC kvkeep_store)
