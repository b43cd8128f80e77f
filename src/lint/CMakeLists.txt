kvkeep_library(lint
  SOURCES history_repair.cc hit_counter.cc lint.cc results.cc segments.cc text_kind.cc
          text_repair.cc tool_repair.cc
  PUBLIC kvkeep_server
  PRIVATE kvkeep_report)
