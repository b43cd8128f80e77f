kvkeep_library(team PUBLIC kvkeep_base PRIVATE hwy::hwy Threads::Threads)
