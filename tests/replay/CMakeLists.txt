kvkeep_test(replay
  SOURCES hit_rates_test.cc trace_test.cc
  LIBRARIES kvkeep_replay)
