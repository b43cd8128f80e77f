// Explains misses: counts those of real requests by reason, and answers questions about prompts
// without changing the cache or its order. For the engine's thread, apart from Ask.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <optional>

#include "kvkeep/engine.h"
#include "lib/cache/prompt_history.h"
#include "lib/manager/tiering.h"
#include "lib/schedule/job.h"

namespace kvkeep {

class Explainer {
 public:
  using Callback = std::function<void(const Explanation&)>;
  // Takes the prompt out of the request, and gives it the keys that the request would have.
  using SequenceMaker = std::function<Sequence(Request&, const Lookup&)>;

  // It borrows the tiers.
  Explainer(const EngineOptions& options, const Layout& layout, int64_t history_bytes,
            Tiering& tiering, SequenceMaker make_sequence);

  // From any thread. It does not wait.
  Status Ask(Request request, Callback done);

  // Answers those that no longer wait for the remote tier, or all of them.
  void AnswerDue(Instant now, bool all = false);
  std::optional<Instant> NextDeadline() const;

  void OnPrefilled(const Job& job, Instant now);
  void OnEnded(const Job& job, Instant now);

  PromptHistory& history() { return history_; }
  const std::map<MissReason, int64_t>& missed_tokens() const { return missed_tokens_; }

 private:
  struct Question {
    Request request;
    Lookup lookup;
    Callback done;
  };

  Explanation Explain(const Sequence& sequence, const Lookup& lookup) const;
  std::vector<Miss> UnscopedMisses(const Sequence& sequence, int32_t cached_tokens) const;

  const bool enable_prefix_caching_;
  const int32_t block_tokens_;
  Tiering& tiering_;
  const SequenceMaker make_sequence_;
  PromptHistory history_;
  std::map<MissReason, int64_t> missed_tokens_;
  mutable std::mutex mutex_;       // For questions_.
  std::list<Question> questions_;  // The oldest first.
};

}  // namespace kvkeep
