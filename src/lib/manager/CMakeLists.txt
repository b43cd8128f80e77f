kvkeep_library(manager PUBLIC kvkeep_events)
