# Traces and their hit rates need only the pool. The simulation needs the whole engine.
kvkeep_library(replay SOURCES hit_rates.cc trace.cc trace_line.cc
  PUBLIC kvkeep_cache kvkeep_json
  PRIVATE Boost::headers)

file(GLOB simulation CONFIGURE_DEPENDS simulation/*.cc)
kvkeep_library(simulation SOURCES report.cc ${simulation}
  PUBLIC kvkeep_engine kvkeep_plan kvkeep_replay
  PRIVATE kvkeep_bench kvkeep_report)
