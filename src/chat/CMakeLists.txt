find_path(ICU_INCLUDE_DIR unicode/utf8.h REQUIRED) # Only its macros, so there is nothing to link.

kvkeep_library(chat
  SOURCES beam_search.cc call_parser.cc chat_dialect.cc chat_renderer.cc chat_template.cc
          prompt_builder.cc python_process.cc resume_points.cc utf8.cc
          idle_thread.cc json_repair.cc reasoning_parser.cc reply_builder.cc reply_constraint.cc
          reply_decoder.cc reply_parser.cc stop_strings.cc token_search.cc
          grammar/automaton.cc grammar/gbnf.cc
          grammar/number_automata.cc grammar/regex_syntax.cc grammar/reply_grammar.cc
          grammar/scalar_rules.cc grammar/schema_compiler.cc grammar/schema_grammar.cc
          grammar/schema_node.cc grammar/shape.cc grammar/text_automata.cc
  PUBLIC kvkeep_json kvkeep_llama)
target_include_directories(kvkeep_chat SYSTEM PRIVATE ${ICU_INCLUDE_DIR})

# Python is optional at build time: completions from a local GGUF run without it.
find_package(Python3 3.12 COMPONENTS Interpreter)
set_property(SOURCE python_process.cc PROPERTY COMPILE_DEFINITIONS
  KVKEEP_BUILT_PYTHON="$<IF:$<BOOL:${Python3_FOUND}>,${Python3_EXECUTABLE},python3>"
  KVKEEP_BUILT_PYTHON_DIR="${PROJECT_SOURCE_DIR}/python")
