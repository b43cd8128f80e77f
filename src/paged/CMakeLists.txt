kvkeep_library(paged
  SOURCES core.cc cpu_device.cc float_rows.cc kv_calibration.cc open_step.cc paged_cache.cc
          paged_step.cc tensor_checks.cc thread_team.cc
  PUBLIC kvkeep_engine
  PRIVATE kvkeep_attention)
