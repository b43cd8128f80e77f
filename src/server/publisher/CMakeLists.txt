find_package(cppzmq REQUIRED)

kvkeep_library(publisher PUBLIC kvkeep_events kvkeep_json PRIVATE cppzmq spdlog::spdlog)
