find_package(Boost 1.81 CONFIG REQUIRED)
find_package(nlohmann_json REQUIRED)

kvkeep_library(replay
  SOURCES hit_rates.cc hit_report.cc optimal_policy.cc prices.cc trace.cc trace_line.cc
  PUBLIC kvkeep_cache kvkeep_report nlohmann_json::nlohmann_json
  PRIVATE Boost::headers)

add_subdirectory(simulation)
