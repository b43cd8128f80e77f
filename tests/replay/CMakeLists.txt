kvkeep_test(replay
  SOURCES hit_rates_test.cc simulation_test.cc trace_test.cc
  LIBRARIES kvkeep_replay kvkeep_simulation)
