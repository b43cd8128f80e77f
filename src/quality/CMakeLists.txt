find_package(nlohmann_json REQUIRED)

kvkeep_library(quality
  SOURCES assess.cc builtin_text.cc compare.cc fit.cc formats.cc loss.cc measurement.cc pass.cc
          probe.cc results.cc retrieval.cc
  PUBLIC kvkeep_base kvkeep_layout
  PRIVATE kvkeep_kernels kvkeep_report nlohmann_json::nlohmann_json)
