kvkeep_library(quality
  PUBLIC kvkeep_layout kvkeep_memory
  PRIVATE kvkeep_json)
