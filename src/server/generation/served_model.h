// What the routes serve. It borrows its parts, all of which are safe to use from any thread.
#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "kvkeep/engine.h"
#include "server/chat/idle_thread.h"
#include "server/chat/prompt_builder.h"
#include "server/http/tenants.h"
#include "server/llama/generation_defaults.h"
#include "server/llama/vocabulary.h"

namespace kvkeep {

class KvEventPublisher;
class RequestLog;
class RequestMetrics;
class ResponseCache;
class ResponseStore;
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
  ResponseStore* response_store = nullptr;
  const KvEventPublisher* kv_events = nullptr;
  // Its own, for slow grammars.
  std::shared_ptr<IdleThreads> idle_threads = std::make_shared<IdleThreads>();
};

}  // namespace kvkeep
