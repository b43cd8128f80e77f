// A request for generation, and the callbacks through which its tokens are chosen and delivered.
// Engine::Submit takes the request and its decoders, and destroys them after Finish. They are
// called on the engine's thread, one at a time, unless they are concurrent (see Decoder). What they
// share with others is theirs to guard.
#pragma once

#include <chrono>
#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kvkeep/context_bound.h"
#include "kvkeep/reply_ending.h"
#include "kvkeep/token.h"

namespace kvkeep {

// Rises with arrival, and is never used twice by one engine.
enum class RequestId : uint64_t {};

enum class FinishReason {
  kStop,       // The decoder asked to stop.
  kLength,     // `max_tokens` or the end of the context.
  kCancelled,  // Engine::Cancel, or the engine was destroyed.
  kFailed,     // The executor failed; a full cache never causes this.
  // Refusals, which come only before admission. The same request may succeed later.
  kQueueFull,
  kQueueTimeout,
};

// How one reply, or one beam search, ended.
struct Outcome {
  FinishReason reason = FinishReason::kStop;
  int32_t prompt_tokens = 0;
  int32_t cached_tokens = 0;  // Prompt tokens that this request never had to compute.
  // Those of them that came from below the pool, by the name of the tier.
  std::map<std::string, int32_t> restored_tokens;
  int32_t completion_tokens = 0;
  int32_t preemptions = 0;
  std::string error;  // With kFailed.
  // Under a bound, the tokens that the last step no longer saw. A hit does not change it.
  std::optional<int32_t> dropped_tokens;
  int32_t retained_tokens = 0;  // The prefix that is retained, if the request asked for that.
  // With `report_block_ids` and prefix caching: one for each full block of prompt and reply that
  // was computed. Equal ids mean a shared prefix. The tenant's secret salts them, so they tell
  // nothing of the text.
  std::vector<uint64_t> block_ids;
};

// Follows a request. It is called on the engine's thread, between steps, so it must not block. It
// may call Engine::Submit and Engine::Cancel.
class RequestListener {
 public:
  virtual ~RequestListener() = default;

  // The request is about to run for the first time, and can no longer be refused.
  virtual void Admitted() {}

  // The last call. The request's blocks are released, and Engine::stats shows that already.
  virtual void Finish(const Outcome& outcome) = 0;

  // The prompt is computed, and the first token is about to be chosen. The count is the outcome's.
  virtual void Prefilled(int32_t /*cached_tokens*/) {}
};

// Chooses the tokens of one reply.
class Decoder : public RequestListener {
 public:
  struct Choice {
    Token token = 0;
    bool stop = false;  // This token is the last.
  };

  // Called exactly once for each generated position, however often the request is preempted, and
  // whatever is drafted for it.
  virtual Choice Next(std::span<const float> logits) = 0;

  // The engine calls this, so a decoder whose choice can take long may override it in place of
  // having Next called. It works until about `until`, which may have passed, and returns nothing if
  // it needs more time. Its request then sits steps out, and it is called again between them with
  // equal logits. Such calls together take about a quarter of a step's time.
  virtual std::optional<Choice> NextBy(std::span<const float> logits,
                                       std::chrono::steady_clock::time_point /*until*/) {
    return Next(logits);
  }

  // If so, Next and NextBy may be called through Executor::ParallelFor: on another thread, and at
  // the same time as those of other concurrent decoders. Calls to one decoder never overlap.
  virtual bool is_concurrent() const { return false; }

  // Asked once it has chosen to stop, before Finish.
  virtual ReplyEnding ending() const { return ReplyEnding::kUnknown; }
};

// A continuation of one of the branches that a search had a step earlier.
struct Branch {
  int32_t parent = 0;
  Token token = 0;
};

// Searches a tree of replies, whose branches advance together and share their blocks. If they fill
// the cache by themselves, the request ends with kLength.
class BeamDecoder : public RequestListener {
 public:
  // The most branches that Next returns. No more than the engine's max_num_seqs, and fewer than the
  // recurrent states that its pool holds.
  virtual int32_t width() const = 0;

  // Takes each branch's logits, of which there is one at first, exactly once for each position.
  // Returns the next branches, or none to stop.
  virtual std::vector<Branch> Next(std::span<const std::span<const float>> logits) = 0;
};

// Reduces the logits before each token of a prompt to a few numbers, such as its log-probability.
// The engine remembers them as it does blocks, so a scored prefix is a hit for the next request
// that scores it. A hit ends where scores are not known. It is called on the engine's thread.
class PromptScorer {
 public:
  virtual ~PromptScorer() = default;

  // Scorers with equal ids have one width, and give equal scores for equal arguments.
  virtual std::string id() const = 0;
  virtual int32_t width() const = 0;  // Numbers in a token's score. At least 1.

  // Not called for tokens whose scores are remembered, and never twice for one position.
  virtual void Score(std::span<const float> logits, Token token, std::span<float> score) = 0;

  // Once, before Prefilled. `scores` is [token after the first][width].
  virtual void Scored(std::vector<float> scores) = 0;
};

// Requests that are useless without each other. Once one is admitted, none is refused for waiting.
struct RequestGroup {
  bool admitted = false;  // For the engine.
};

// Asks that a request's blocks be evicted last, for a time after it ends. They still yield to
// admitted requests, expire with `cache_ttl`, and go in an erasure. What a tenant retains is
// bounded by its quota and by `max_retained_share`.
struct CacheRetention {
  std::chrono::milliseconds time{0};                     // 0 is none.
  int32_t tokens = std::numeric_limits<int32_t>::max();  // Of the prompt and then the reply.
};

struct Request {
  std::vector<Token> prompt;
  int32_t max_tokens = std::numeric_limits<int32_t>::max();  // A cap, not a reservation.
  int32_t priority = 0;  // Lower runs first. Above 0 is background work.
  // When its client began to send it, if that was before Submit. Time in the queue counts from
  // then, and so does whether an erasure covers it.
  std::optional<std::chrono::steady_clock::time_point> received_at;
  // Requests share blocks only if both of these are equal.
  std::string tenant;
  std::string cache_salt;
  std::shared_ptr<RequestGroup> group;  // Optional.

  // Either a decoder, with any number of forks, or a beam decoder.
  std::unique_ptr<Decoder> decoder;
  // Further replies to the same prompt, which is computed and stored once. Each ends by itself.
  std::vector<std::unique_ptr<Decoder>> forks;
  std::unique_ptr<BeamDecoder> beam_decoder;

  // Takes the place of the engine's, whole.
  std::optional<ContextBound> context_bound;
  // Positions at which later prompts are likely to part from this one, such as the end of its
  // system prompt. Layers that see only recent tokens keep cached what a hit there needs, and
  // recurrent layers take a checkpoint.
  std::vector<int32_t> resume_points;
  CacheRetention retention;
  std::shared_ptr<PromptScorer> prompt_scorer;  // Optional.
};

}  // namespace kvkeep
