kvkeep_library(http PUBLIC kvkeep_json kvkeep_tls PRIVATE Boost::headers spdlog::spdlog Threads::Threads)
