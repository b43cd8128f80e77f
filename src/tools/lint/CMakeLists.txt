kvkeep_library(lint
  PUBLIC kvkeep_api
  PRIVATE kvkeep_report)
