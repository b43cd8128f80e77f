// Has decoders choose from a step's logits, those that allow it across the executor's threads.
// For the engine's thread.
//
// A draft is verified by choosing as ever: a decoder sees the logits that follow a draft token only
// once it has chosen that token by itself.
//
// Decoders that need more time get it between steps. Those whose choices are cheapest go first, so
// that a slow one delays only its own reply. The one that has waited longest also gets a share of
// each round, so that none starves.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "kvkeep/executor.h"
#include "kvkeep/request.h"
#include "lib/base/instant.h"

namespace kvkeep {

class Choices {
 public:
  using Logits = std::span<const std::span<const float>>;  // [row]

  struct Hooks {
    std::function<Instant()> now;  // For any thread.
    // The decoder has chosen this token of its draft, and goes on.
    std::function<void(RequestId, size_t position)> on_accepted;
    // It has chosen a token whose KV is not computed. This may call Remove.
    std::function<void(RequestId, Decoder::Choice)> on_chosen;
  };

  // Borrows the executor, for its threads.
  Choices(Executor& executor, Hooks hooks) : executor_(executor), hooks_(std::move(hooks)) {}

  Instant now() const { return hooks_.now(); }

  // `logits` has a row for the next token, and one more for each token of `draft`. Both stay valid
  // until the next Continue returns, and what is not verified by then is dropped.
  void Add(RequestId id, Decoder& decoder, Logits logits, std::span<const Token> draft);
  void Remove(RequestId id) { entries_.erase(id); }  // Its job has ended.

  // Makes those of the choices added since the last call that need no time of their own.
  void Begin();

  // Takes about `allowance` at most. False if no choice was waiting.
  bool Continue(Instant::duration allowance);

 private:
  // What one reply has to choose after a step.
  struct Task {
    void Work(Instant until);

    Decoder* decoder = nullptr;
    std::span<const float> logits;                   // Of the choice under way.
    std::shared_ptr<const std::vector<float>> copy;  // A prompt's forks share one.
    std::span<const Token> draft;
    Logits draft_logits;  // [draft token]
    size_t accepted = 0;
    size_t reported = 0;  // Of those.
    std::optional<Decoder::Choice> last;
    Instant::duration cost{0};  // So far, but for Begin.
  };

  struct Entry {
    std::optional<Task> task;
    // Of a token. A newcomer's is a guess, between those of plain grammars and of slow ones.
    Instant::duration last_cost = std::chrono::microseconds(500);
    int64_t served_in_round = 0;
  };

  void ForEachTask(std::span<const RequestId> ids, const std::function<void(Entry&)>& work);
  void Serve(std::span<const RequestId> ids, Instant until);
  void Report(RequestId id);
  void CopyLogits();

  Executor& executor_;
  const Hooks hooks_;
  std::map<RequestId, Entry> entries_;
  std::vector<RequestId> added_;
  int64_t round_ = 0;
};

}  // namespace kvkeep
