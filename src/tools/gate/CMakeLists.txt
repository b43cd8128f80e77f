kvkeep_library(gate
  PUBLIC kvkeep_client kvkeep_http kvkeep_schedule
  PRIVATE prometheus-cpp::core spdlog::spdlog)
