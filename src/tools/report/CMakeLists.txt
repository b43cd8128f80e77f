kvkeep_library(report PUBLIC kvkeep_base)
