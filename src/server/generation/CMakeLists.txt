kvkeep_library(generation
  PUBLIC kvkeep_chat kvkeep_engine kvkeep_monitor
  PRIVATE Boost::headers spdlog::spdlog)
