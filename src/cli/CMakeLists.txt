find_package(CLI11 REQUIRED)
find_package(indicators REQUIRED)
find_package(spdlog REQUIRED)

# Apart from the program, so that tests can link it.
kvkeep_library(cli SOURCES resources.cc PUBLIC kvkeep_base)

kvkeep_program(kvkeep SOURCES
  bench_command.cc bench_progress.cc chat_flags.cc gate_command.cc kv_choice.cc lint_command.cc
  listen_flags.cc main.cc output.cc plan_command.cc pull_command.cc quality_command.cc
  quality_text.cc replay_command.cc serve_command.cc serve_flags.cc simulation_flags.cc
  sizing_flags.cc tier_flags.cc
  LIBRARIES
  kvkeep_api kvkeep_bench kvkeep_cli kvkeep_gate kvkeep_lint kvkeep_plan_tool kvkeep_pull
  kvkeep_quality_tool kvkeep_replay kvkeep_simulation CLI11::CLI11 indicators::indicators
  spdlog::spdlog)
set_target_properties(kvkeep PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set_property(SOURCE main.cc PROPERTY COMPILE_DEFINITIONS KVKEEP_VERSION="${PROJECT_VERSION}")
