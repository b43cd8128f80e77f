kvkeep_library(json SOURCES field.cc json.cc PUBLIC kvkeep_base nlohmann_json::nlohmann_json)
