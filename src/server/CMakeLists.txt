find_package(Boost 1.81 CONFIG REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)
find_package(spdlog REQUIRED)
find_package(Threads REQUIRED)

# HTTP, with no knowledge of models.
kvkeep_library(http
  SOURCES http.cc http_codec.cc http_connection.cc http_server.cc tenants.cc
  PUBLIC kvkeep_json
  PRIVATE Boost::headers spdlog::spdlog Threads::Threads)

add_subdirectory(page)

kvkeep_library(server
  SOURCES access.cc answer.cc anthropic_reply.cc anthropic_request.cc bound_fields.cc cache_admin.cc
          cache_explain.cc cache_warm.cc chat_completions.cc chat_prompt.cc chat_request.cc
          completions.cc generation.cc messages.cc metrics.cc openai_demand.cc openai_reply.cc
          openai_request.cc prompt_map.cc reply_writer.cc request_file.cc request_log.cc
          request_metrics.cc request_prompts.cc response_cache.cc routes.cc text_prompts.cc
          tokenize.cc unsupported_parameters.cc word_memos.cc
  PUBLIC kvkeep_chat kvkeep_engine kvkeep_http prometheus-cpp::core
  PRIVATE kvkeep_page spdlog::spdlog)
