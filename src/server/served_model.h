// What the routes serve. It borrows its parts, all of which are safe to use from any thread.
#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "chat/idle_thread.h"
#include "chat/prompt_builder.h"
#include "kvkeep/engine.h"
#include "llama/generation_defaults.h"
#include "llama/vocabulary.h"
#include "server/tenants.h"

namespace kvkeep {

class RequestLog;
class RequestMetrics;
class ResponseCache;
class WordMemos;

struct ServedModel {
  std::string name;  // Valid UTF-8.
  const Vocabulary& vocabulary;
  const PromptBuilder& prompts;
  Engine& engine;
  const Tenants& tenants;
  RequestMetrics& metrics;
  ResponseCache* response_cache = nullptr;
  const RequestLog* log = nullptr;
  std::chrono::milliseconds max_step_time{0};  // Beyond it the engine counts as stuck.
  WordMemos* word_memos = nullptr;
  GenerationDefaults defaults = {};
  // Its own, for slow grammars.
  std::shared_ptr<IdleThreads> idle_threads = std::make_shared<IdleThreads>();
};

}  // namespace kvkeep
