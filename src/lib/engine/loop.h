// The part of the engine that one thread owns: cache, scheduler, and the step that drives them.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "kvkeep/engine.h"
#include "lib/cache/kv_cache.h"
#include "lib/engine/client.h"
#include "lib/engine/deferred_choices.h"
#include "lib/engine/explainer.h"
#include "lib/engine/history_limits.h"
#include "lib/engine/mailbox.h"
#include "lib/engine/step_views.h"
#include "lib/manager/bound_rules.h"
#include "lib/manager/tiering.h"
#include "lib/schedule/scheduler.h"
#include "lib/store/pages.h"

namespace kvkeep {

class Engine::Loop {
 public:
  // `options` are within the executor's limits, and `max_model_len` tokens fit the arena.
  Loop(Executor& executor, const EngineOptions& options, int32_t max_model_len, PageArena arena,
       TierBackends backends, const HistoryLimits& limits);
  ~Loop();

  // These are safe from any thread.
  Result<RequestId> Submit(Request request);
  Status Explain(Request request, Explainer::Callback done);
  void Cancel(RequestId id);
  void Erase(const std::optional<std::string>& tenant, Erasures::Callback done);
  void ResetPrefixCache(std::function<void()> done);
  EngineStats stats() const { return mailbox_.stats(); }
  uint64_t ErasureEpoch(std::string_view tenant) { return tiering_.ErasureEpoch(tenant); }
  Tiering& tiering() { return tiering_; }  // Its header says which calls are safe from any thread.
  const EngineOptions& options() const { return options_; }
  const Layout& layout() const { return cache_.layout(); }
  int32_t vocab_size() const { return vocab_size_; }
  int32_t max_model_len() const { return max_model_len_; }
  const BoundRules& bounds() const { return bounds_; }

  const BlockPool& pool() const { return cache_.pool(); }
  bool Step(Instant now);
  void WaitForWork(const std::stop_token& stop, Instant now);

 private:
  using Logits = std::span<const std::span<const float>>;  // [branch]

  void ReadMail();
  void AddThoseDue();
  void Add(Mailbox::Arrival arrival);
  Sequence MakeSequence(Request& request, const Lookup& lookup);
  void Retire(const Owner& owner);
  void Execute(std::span<const Chunk> plan);
  void Decode(Job& job, Logits logits);
  bool DecodeOne(Job& job, std::span<const float> logits, Instant until);
  void DecodeBeams(Job& job, Logits logits);
  bool IsToken(Token token) const { return token >= 0 && token < vocab_size_; }
  void End(Job& job, FinishReason reason, std::string error = {});
  int32_t Retain(const Job& job, const CacheRetention& retention);
  void Report();

  Executor& executor_;
  const EngineOptions options_;
  const int32_t vocab_size_;
  const int32_t max_model_len_;
  const BoundRules bounds_;
  Mailbox mailbox_;
  Pages pages_;
  KvCache cache_;
  DeferredChoices deferred_;
  Tiering tiering_;
  Explainer explainer_;
  Scheduler scheduler_;
  StepViews views_;
  std::map<RequestId, Mailbox::Arrival> looking_up_;  // Waiting for the remote tier.
  std::map<RequestId, Client> clients_;               // One for each of the scheduler's jobs.
  std::vector<std::pair<Client, Outcome>> endings_;   // Not reported yet.
  EngineStats stats_;
  Instant now_;  // When this step began.
  int32_t last_step_tokens_ = 0;
};

}  // namespace kvkeep
