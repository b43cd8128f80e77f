kvkeep_library(quality_tool
  PUBLIC kvkeep_llama kvkeep_quality
  PRIVATE kvkeep_json kvkeep_report kvkeep_text)
