add_subdirectory(page)

kvkeep_library(monitor PUBLIC kvkeep_http prometheus-cpp::core spdlog::spdlog)
