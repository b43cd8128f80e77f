find_package(Boost 1.81 CONFIG REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)
find_package(spdlog REQUIRED)

# HTTP, keys and errors, with no knowledge of models.
kvkeep_library(http
  SOURCES access.cc http.cc http_codec.cc http_connection.cc http_server.cc origin_policy.cc
          responses.cc tenants.cc worker_pool.cc
  PUBLIC kvkeep_json
  PRIVATE Boost::headers spdlog::spdlog Threads::Threads)

add_subdirectory(gate)
add_subdirectory(page)

kvkeep_library(server
  SOURCES answer.cc anthropic_reply.cc anthropic_request.cc bound_fields.cc cache_admin.cc
          cache_explain.cc cache_warm.cc chat_completions.cc chat_request.cc completions.cc
          generation.cc generation_fields.cc messages.cc metrics.cc models.cc openai_chat.cc
          openai_demand.cc openai_reply.cc prompt_map.cc reply_format.cc reply_writer.cc
          request_file.cc request_log.cc request_metrics.cc request_prompts.cc response_cache.cc
          routes.cc text_prompts.cc tokenize.cc unsupported_parameters.cc word_memos.cc
  PUBLIC kvkeep_chat kvkeep_engine kvkeep_http prometheus-cpp::core
  PRIVATE kvkeep_page spdlog::spdlog)
