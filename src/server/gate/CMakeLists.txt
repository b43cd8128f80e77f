kvkeep_library(gate
  SOURCES gate.cc gate_queue.cc gate_service.cc gauge.cc gauge_poller.cc rewrite.cc start_meter.cc
          upstream.cc
  PUBLIC kvkeep_client kvkeep_http kvkeep_schedule
  PRIVATE prometheus-cpp::core spdlog::spdlog)
