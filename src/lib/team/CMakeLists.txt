kvkeep_library(team PUBLIC kvkeep_base PRIVATE Threads::Threads)
