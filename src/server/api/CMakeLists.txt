kvkeep_library(api
  FOLDERS anthropic cache openai responses
  PUBLIC kvkeep_generation kvkeep_publisher
  PRIVATE kvkeep_page spdlog::spdlog)
set_property(SOURCE discovery.cc PROPERTY COMPILE_DEFINITIONS KVKEEP_VERSION="${PROJECT_VERSION}")
