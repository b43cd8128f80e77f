kvkeep_library(replay
  PUBLIC kvkeep_cache kvkeep_json kvkeep_report
  PRIVATE Boost::headers)

add_subdirectory(simulation)
