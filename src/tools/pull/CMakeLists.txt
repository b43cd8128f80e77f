kvkeep_library(pull PUBLIC kvkeep_base PRIVATE kvkeep_chat kvkeep_report)
