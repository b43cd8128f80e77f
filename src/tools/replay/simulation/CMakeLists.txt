kvkeep_library(simulation
  PUBLIC kvkeep_engine kvkeep_plan kvkeep_replay
  PRIVATE kvkeep_bench)
