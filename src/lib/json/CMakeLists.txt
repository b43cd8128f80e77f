kvkeep_library(json PUBLIC kvkeep_base nlohmann_json::nlohmann_json)
