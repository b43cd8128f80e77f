kvkeep_library(bench
  SOURCES endpoint.cc html_report.cc load.cc measure.cc reply_reader.cc run_file.cc settings.cc
          statistics.cc sweep.cc text_report.cc workload.cc
  PUBLIC kvkeep_client kvkeep_report nlohmann_json::nlohmann_json)
