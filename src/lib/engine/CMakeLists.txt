kvkeep_library(engine PUBLIC kvkeep_schedule)
