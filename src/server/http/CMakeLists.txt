kvkeep_library(http PUBLIC kvkeep_json PRIVATE Boost::headers spdlog::spdlog Threads::Threads)
