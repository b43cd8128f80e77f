find_package(Boost 1.81 CONFIG REQUIRED)

kvkeep_library(replay
  SOURCES hit_rates.cc hit_report.cc optimal_policy.cc prices.cc trace.cc trace_line.cc
  PUBLIC kvkeep_cache kvkeep_json kvkeep_report
  PRIVATE Boost::headers)

add_subdirectory(simulation)
