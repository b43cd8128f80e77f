kvkeep_library(grammar PUBLIC kvkeep_text)
