kvkeep_library(api
  FOLDERS anthropic cache openai
  PUBLIC kvkeep_generation
  PRIVATE kvkeep_page spdlog::spdlog)
