kvkeep_library(simulation
  SOURCES cost_model.cc deployment.cc miniature.cc replay_report.cc replica.cc router.cc
          simulate.cc study.cc study_report.cc timed_io.cc timed_store.cc
  PUBLIC kvkeep_engine kvkeep_plan kvkeep_replay
  PRIVATE kvkeep_bench)
