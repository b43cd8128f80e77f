kvkeep_library(plan PUBLIC kvkeep_json kvkeep_layout)
