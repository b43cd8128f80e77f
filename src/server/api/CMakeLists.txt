kvkeep_library(api
  FOLDERS anthropic cache openai responses
  PUBLIC kvkeep_generation
  PRIVATE kvkeep_page spdlog::spdlog)
