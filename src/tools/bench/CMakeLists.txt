kvkeep_library(bench PUBLIC kvkeep_client kvkeep_report nlohmann_json::nlohmann_json)
