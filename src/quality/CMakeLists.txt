kvkeep_library(quality
  SOURCES assess.cc builtin_text.cc compare.cc fit.cc formats.cc loss.cc measurement.cc pass.cc
          probe.cc results.cc retrieval.cc
  PUBLIC kvkeep_layout kvkeep_memory
  PRIVATE kvkeep_json kvkeep_report)
