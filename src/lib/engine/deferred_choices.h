// The decoders that need more time to choose a token, and the time that they get between steps.
// For the engine's thread.
//
// Those whose choices are cheapest go first, so that a slow one delays only its own reply. The one
// that has waited longest also gets a share of each round, so that none starves.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "kvkeep/request.h"
#include "lib/base/instant.h"

namespace kvkeep {

class DeferredChoices {
 public:
  // Lets a job's decoder work until a time. True if it has chosen. It may call Remove.
  using Offer = std::function<bool(RequestId, std::span<const float> logits, Instant until)>;

  DeferredChoices(std::function<Instant()> now, Offer offer)
      : now_(std::move(now)), offer_(std::move(offer)) {}

  Instant now() const { return now_(); }

  // `logits` stay valid until the next Continue returns.
  void Add(RequestId id, std::span<const float> logits);
  void Remove(RequestId id) { entries_.erase(id); }  // Its job has ended.

  // Takes about `allowance` at most. False if no choice was waiting.
  bool Continue(Instant::duration allowance);

 private:
  struct Entry {
    std::span<const float> logits;                   // Empty between choices.
    std::shared_ptr<const std::vector<float>> copy;  // A prompt's forks share one.
    Instant::duration cost{0};                       // Of this choice so far.
    // A newcomer's is a guess, between those of plain grammars and of slow ones.
    Instant::duration last_cost = std::chrono::microseconds(500);
    int64_t served_in_round = 0;
  };

  void Serve(RequestId id, Instant until);
  void CopyLogits();

  const std::function<Instant()> now_;
  const Offer offer_;
  std::map<RequestId, Entry> entries_;
  int64_t round_ = 0;
};

}  // namespace kvkeep
