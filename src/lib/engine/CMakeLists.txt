kvkeep_library(engine PUBLIC kvkeep_manager)
