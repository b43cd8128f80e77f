kvkeep_library(lint
  PUBLIC kvkeep_api
  PRIVATE kvkeep_cache kvkeep_report)
