// The part of the engine that one thread owns: the step that drives the KV manager, the scheduler,
// the executor and the requests' decoders.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "kvkeep/engine.h"
#include "lib/engine/choices.h"
#include "lib/engine/mailbox.h"
#include "lib/engine/prompt_scores.h"
#include "lib/manager/kv_manager.h"
#include "lib/schedule/scheduler.h"

namespace kvkeep {

// An infinity is not one.
bool HasNan(std::span<const float> logits);

class Engine::Loop {
 public:
  // `options` are within the executor's limits, and the served context fits the arena.
  Loop(Executor& executor, const EngineOptions& options, const KvManagerOptions& manager_options,
       PageArena arena, TierBackends backends);
  ~Loop();

  // These are for any thread. The manager's header says which of its calls are.
  const ModelInfo& info() const { return info_; }
  const EngineOptions& options() const { return options_; }
  Mailbox& mailbox() { return mailbox_; }
  KvManager& manager() { return manager_; }

  bool Step(Instant now);
  void WaitForWork(const std::stop_token& stop, Instant now);

  // Commands, which come through the mailbox.
  void Cancel(RequestId id);
  void ResetPrefixCache(const std::function<void()>& done);

 private:
  using Logits = Choices::Logits;

  // The decoders that wait on one job.
  struct Client {
    void ForEachListener(const std::function<void(RequestListener&)>& visit) const;

    RequestId request_id{};  // A fork's job has one of the ids that follow its request's.
    std::unique_ptr<Decoder> decoder;
    std::unique_ptr<BeamDecoder> beam_decoder;
    std::vector<std::unique_ptr<Decoder>> forks;  // Until the prompt is computed.
    CacheRetention retention;
  };

  void ReadMail();
  void Add(Mailbox::Arrival arrival);
  void AnswerQuestions(Instant due_by);
  void RunStep(const StepPlan& plan);
  void CompleteAll(std::span<const Chunk> chunks, Logits logits);
  void Complete(const Chunk& chunk, Logits logits, const Status& sound);
  void Decode(Job& job, Logits logits);
  void AcceptDraftToken(RequestId id, size_t position);
  void AppendChoice(RequestId id, Decoder::Choice choice);
  void DecodeBeams(Job& job, Logits logits);
  bool IsToken(Token token) const { return token >= 0 && token < info_.vocab_size; }
  void End(Job& job, FinishReason reason, std::string error = {});
  void Report();

  Executor& executor_;
  const ModelInfo info_;
  const EngineOptions options_;
  Mailbox mailbox_;  // Before the manager, whose threads wake it.
  Pages pages_;
  Choices choices_;
  KvManager manager_;
  Scheduler scheduler_;
  StepViews views_;
  std::map<RequestId, Mailbox::Arrival> looking_up_;  // Waiting for the remote tier.
  std::map<RequestId, Client> clients_;               // One for each of the scheduler's jobs.
  std::map<RequestId, PromptScores> scoring_;         // Until their prompts are computed.
  std::vector<std::pair<Client, Outcome>> endings_;   // Not reported yet.
  EngineStats stats_;
  Instant now_;  // When this step began.
  int32_t last_step_tokens_ = 0;
};

}  // namespace kvkeep
