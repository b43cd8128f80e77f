# JSON within limits, and its typed reader. They know nothing of HTTP, and the library uses them too.
kvkeep_library(json
  SOURCES ${CMAKE_CURRENT_LIST_DIR}/field.cc ${CMAKE_CURRENT_LIST_DIR}/json.cc
  PUBLIC kvkeep_base nlohmann_json::nlohmann_json)
