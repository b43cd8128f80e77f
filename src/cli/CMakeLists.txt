find_package(CLI11 REQUIRED)
find_package(indicators REQUIRED)
find_package(spdlog REQUIRED)

kvkeep_library(cli
  SOURCES find_spec.cc pull.cc resources.cc
  PUBLIC kvkeep_base kvkeep_plan
  PRIVATE kvkeep_chat kvkeep_llama)

add_executable(kvkeep main.cc bench_command.cc bench_output.cc gate_command.cc listen_flags.cc pull_command.cc
               serve_command.cc serve_flags.cc tier_flags.cc)
target_sources(kvkeep PRIVATE plan_command.cc simulation_flags.cc sizing_flags.cc)
target_link_libraries(kvkeep PRIVATE kvkeep_plan_report kvkeep_simulation)
kvkeep_set_flags(kvkeep)
target_link_libraries(kvkeep PRIVATE kvkeep_bench kvkeep_cli kvkeep_gate kvkeep_server CLI11::CLI11
                      indicators::indicators spdlog::spdlog)
target_sources(kvkeep PRIVATE kv_choice.cc quality_command.cc quality_text.cc)
target_link_libraries(kvkeep PRIVATE kvkeep_quality)
target_sources(kvkeep PRIVATE chat_flags.cc)
target_sources(kvkeep PRIVATE replay_command.cc)
target_link_libraries(kvkeep PRIVATE kvkeep_replay)
target_sources(kvkeep PRIVATE lint_command.cc)
target_link_libraries(kvkeep PRIVATE kvkeep_lint)
set_target_properties(kvkeep PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set_property(SOURCE main.cc PROPERTY COMPILE_DEFINITIONS KVKEEP_VERSION="${PROJECT_VERSION}")
