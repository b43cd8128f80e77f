# Traces and their hit rates need only the pool. Checkpoints and the simulation need more.
kvkeep_library(replay SOURCES disk_order.cc hit_rates.cc trace.cc trace_line.cc
  PUBLIC kvkeep_cache kvkeep_json
  PRIVATE Boost::headers)

file(GLOB simulation CONFIGURE_DEPENDS simulation/*.cc)
kvkeep_library(simulation SOURCES checkpoint_rates.cc report.cc ${simulation}
  PUBLIC kvkeep_engine kvkeep_plan kvkeep_replay
  PRIVATE kvkeep_bench kvkeep_report)
