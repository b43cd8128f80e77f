kvkeep_library(schedule PUBLIC kvkeep_manager)
