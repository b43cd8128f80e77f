#include "server/generation/generation.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "lib/base/strings.h"
#include "server/chat/echo_decoder.h"
#include "server/chat/reply_decoder.h"
#include "server/generation/response_cache.h"

namespace kvkeep {

// One run of a request's prompts on the engine, and the clients that it answers. Thread-safe: a
// worker starts it, the engine's thread feeds it, and the I/O thread reports clients that leave.
class Generation : public std::enable_shared_from_this<Generation> {
 public:
  // With a `cache_key`, it keeps its replies for clients that join later, for as long as the
  // response cache grants it their memory.
  Generation(const ServedModel& model, size_t num_choices, std::optional<Digest> cache_key)
      : model_(model), cache_key_(cache_key), kept_(num_choices), unfinished_(num_choices) {}

  // Gives the client all that there is so far, and the rest as it comes. The work is cancelled when
  // the last client leaves. False if the start of the replies is no longer there, or if the engine
  // would wait long while the client catches up.
  bool Join(const std::shared_ptr<ReplyWriter>& writer, const Responder& responder);

  // Call it once. Clients hear of any failure.
  void Start(Submission submission);

 private:
  void AddDecoders(const TokenizedRequest& request, ReplyOptions options, size_t prompt,
                   Request& made);
  void OnAdmitted(bool is_last_prompt);
  void Receive(size_t choice, ReplyPart part);
  void Leave(const ReplyWriter* writer);

  // These need the lock. Nothing may reach a client until the generation is open, since the request
  // can be refused until then, and a stream has no way to take a status.
  bool is_open() const { return submitted_ && admitted_; }
  void Open();
  void CatchUp(ReplyWriter& writer) const;
  void StopKeeping();
  void Abort(const Outcome& outcome);

  const ServedModel& model_;
  std::mutex mutex_;  // Taken before the response cache's.
  std::optional<Digest> cache_key_;
  std::vector<std::shared_ptr<ReplyWriter>> writers_;
  std::vector<RequestId> ids_;
  // Each choice so far. With no cache key, it is empty once the generation is open.
  std::vector<std::optional<ReplyPart>> kept_;
  int64_t kept_bytes_ = 0;  // As the response cache counts them.
  size_t unfinished_;
  bool submitted_ = false;  // Every prompt.
  bool admitted_ = false;   // Any prompt.
  bool aborted_ = false;
};

namespace {

// A client catches up under the lock that the engine's thread needs. This is some 64 KiB of text,
// or 300 tokens with 20 alternatives each.
constexpr int64_t kMaxCatchUpBytes = 128 << 10;

// Twice its size, since strings and vectors grow by doubling.
int64_t BytesToKeep(const ReplyPart& part) {
  size_t bytes = part.stop_string.size() + (part.outcome ? sizeof(ReplyPart) : 0);
  for (const ReplySpan& span : part.spans) {
    // Any other span lengthens the last, or follows a call: as its arguments, or as text.
    bytes += span.text.size() + (span.kind == ReplySpan::Kind::kCall ? 3 * sizeof span : 0);
  }
  if (part.outcome) bytes += part.outcome->block_ids.size() * sizeof(uint64_t);
  if (part.prompt_scores) bytes += part.prompt_scores->bytes();
  for (const ScoredToken& token : part.tokens) {
    bytes += sizeof token + token.sample.top.size() * sizeof(TokenLogprob);
  }
  return static_cast<int64_t>(2 * bytes);
}

bool IsDeterministic(const GenerationOptions& options) {
  return options.beams || options.sampling.temperature == 0 || options.sampling.seed ||
         options.max_tokens == 0;
}

// Null if the replies have nothing of their prompt. `made` gets its scorer.
std::shared_ptr<const Echo> AddEcho(const TokenizedRequest& request, size_t prompt, Request& made) {
  const GenerationOptions& options = request.options;
  if (!options.echo && !options.prompt_logprobs) return nullptr;
  Echo echo{.text = options.echo ? request.echoes[prompt] : "",
            .top_logprobs = options.echo_logprobs,
            .scores_apart = options.prompt_logprobs.has_value()};
  if (const std::optional<int32_t> alternatives = options.prompt_alternatives()) {
    made.prompt_scorer = echo.scores = std::make_shared<ScoredPrompt>(made.prompt, *alternatives);
  }
  return std::make_shared<Echo>(std::move(echo));
}

}  // namespace

bool Generation::Join(const std::shared_ptr<ReplyWriter>& writer, const Responder& responder) {
  std::unique_lock lock(mutex_);
  if (aborted_ || kept_.empty()) return false;
  if (is_open() && unfinished_ == 0) {
    lock.unlock();  // Nothing changes any more.
    CatchUp(*writer);
    return true;
  }
  if (kept_bytes_ > kMaxCatchUpBytes) return false;
  if (is_open()) CatchUp(*writer);
  writers_.push_back(writer);
  lock.unlock();
  responder.OnAbandoned([self = shared_from_this(), writer] { self->Leave(writer.get()); });
  return true;
}

void Generation::Start(Submission submission) {
  const TokenizedRequest& request = submission.request();
  const ReplyOptions options{.sampling = request.options.sampling,
                             .stop_strings = StopStrings(request.options.stop_strings),
                             .stop_tokens = request.options.stop_tokens,
                             .ignore_eos = request.options.ignore_eos,
                             .skip_special_tokens = request.options.skip_special_tokens,
                             .syntax = request.syntax,
                             .grammar = request.grammar};
  const auto group = request.prompts.size() > 1 ? std::make_shared<RequestGroup>() : nullptr;
  for (size_t prompt = 0; prompt < request.prompts.size(); ++prompt) {
    Request made = submission.TakePrompt(prompt);
    made.group = group;
    AddDecoders(request, options, prompt, made);
    const Result<RequestId> id = model_.engine.Submit(std::move(made));
    const std::scoped_lock lock(mutex_);
    if (!id) {
      const bool overloaded = id.error().code == ErrorCode::kOverloaded;
      return Abort({.reason = overloaded ? FinishReason::kQueueFull : FinishReason::kFailed,
                    .error = id.error().message});
    }
    if (aborted_) return model_.engine.Cancel(*id);
    ids_.push_back(*id);
  }
  const std::scoped_lock lock(mutex_);
  if (!std::exchange(submitted_, true) && is_open()) Open();
}

void Generation::AddDecoders(const TokenizedRequest& request, ReplyOptions options, size_t prompt,
                             Request& made) {
  const int32_t replies = request.options.replies_per_prompt;
  const bool is_last = prompt + 1 == request.prompts.size();
  const auto self = shared_from_this();
  const ReplySink sink{.admitted = [self, is_last] { self->OnAdmitted(is_last); },
                       .receive =
                           [self, first = prompt * replies](size_t choice, ReplyPart part) {
                             self->Receive(first + choice, std::move(part));
                           }};
  if (const auto& beams = request.options.beams) {
    made.beam_decoder =
        std::make_unique<BeamSearch>(model_.vocabulary, std::move(options), *beams, replies, sink);
    return;
  }
  const std::shared_ptr<const Echo> echo = AddEcho(request, prompt, made);
  const ReplySink rest = echo ? SinkAfter(*echo, sink) : sink;
  for (int32_t choice = 0; choice < replies; ++choice) {
    std::unique_ptr<Decoder>& decoder = choice == 0 ? made.decoder : made.forks.emplace_back();
    if (request.options.max_tokens > 0) {
      decoder = std::make_unique<ReplyDecoder>(model_.vocabulary, options, made.prompt, choice,
                                               rest, model_.idle_threads->Of(made.tenant));
    }
    if (echo) {
      decoder = std::make_unique<EchoDecoder>(model_.vocabulary, echo, choice, sink,
                                              std::move(decoder), rest);
    }
    // As in vLLM, choice i is what the seed plus i gives alone.
    std::optional<int64_t>& seed = options.sampling.seed;
    if (seed) seed = static_cast<int64_t>(static_cast<uint64_t>(*seed) + 1);
  }
}

// The engine's threads can take the core from Start as it submits, so tokens must not wait for it.
void Generation::OnAdmitted(bool is_last_prompt) {
  const std::scoped_lock lock(mutex_);
  if (is_open()) return;
  admitted_ = true;
  submitted_ = submitted_ || is_last_prompt;
  if (is_open()) Open();
}

void Generation::Open() {
  for (const auto& writer : writers_) CatchUp(*writer);
  if (!cache_key_) kept_.clear();
  if (unfinished_ == 0) writers_.clear();
}

void Generation::Receive(size_t choice, ReplyPart part) {
  const std::scoped_lock lock(mutex_);
  if (aborted_) return;
  if (part.outcome && !IsComplete(part.outcome->reason)) return Abort(*part.outcome);
  if (cache_key_) {
    const int64_t bytes = BytesToKeep(part);
    kept_bytes_ += bytes;
    if (!model_.response_cache->Reserve(*cache_key_, *this, bytes)) StopKeeping();
  }
  if (is_open()) {
    for (const auto& writer : writers_) writer->Deliver(choice, part);
  }
  if (part.outcome && --unfinished_ == 0 && is_open()) writers_.clear();
  if (kept_.empty()) return;
  if (!kept_[choice]) kept_[choice].emplace();
  kept_[choice]->Append(std::move(part));
}

void Generation::Leave(const ReplyWriter* writer) {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find(writers_, writer, &std::shared_ptr<ReplyWriter>::get);
  if (found == writers_.end()) return;
  const Outcome cancelled{.reason = FinishReason::kCancelled};
  if (writers_.size() == 1) return Abort(cancelled);
  (*found)->Fail(cancelled);
  writers_.erase(found);
}

void Generation::CatchUp(ReplyWriter& writer) const {
  writer.Open();
  for (size_t choice = 0; choice < kept_.size(); ++choice) {
    if (kept_[choice]) writer.Deliver(choice, *kept_[choice]);
  }
}

void Generation::StopKeeping() {
  if (cache_key_) model_.response_cache->Forget(*std::exchange(cache_key_, std::nullopt), *this);
  if (is_open()) kept_.clear();
}

void Generation::Abort(const Outcome& outcome) {
  if (std::exchange(aborted_, true)) return;
  if (outcome.reason == FinishReason::kFailed) spdlog::error("The model failed: {}", outcome.error);
  StopKeeping();
  for (const RequestId id : ids_) model_.engine.Cancel(id);
  for (const auto& writer : std::exchange(writers_, {})) writer->Fail(outcome);
}

void Answer(const ServedModel& model, const Call& call, Submission submission,
            const MakeReplyFormat& make_format) {
  using enum ReplyWriter::CacheUse;
  const TokenizedRequest& request = submission.request();
  const auto join = [&](Generation& generation, ReplyWriter::CacheUse use) {
    auto format = make_format(model, request);
    return generation.Join(
        std::make_shared<ReplyWriter>(model, call, request, std::move(format), use),
        call.responder);
  };
  ResponseCache* cache = model.response_cache;
  const std::string control = ToLower(call.request.Header("cache-control"));
  if (cache == nullptr || !IsDeterministic(request.options) ||
      control.find("no-store") != std::string::npos) {
    const auto generation =
        std::make_shared<Generation>(model, request.num_choices(), std::nullopt);
    join(*generation, cache == nullptr ? kOff : kBypass);
    return generation->Start(std::move(submission));
  }

  const std::string& tenant = call.tenant.name;
  const bool refresh = control.find("no-cache") != std::string::npos;
  while (true) {
    const uint64_t epoch = model.engine.ErasureEpoch(tenant);
    const Digest key = ResponseKey(tenant, epoch, request);
    const auto fresh = std::make_shared<Generation>(model, request.num_choices(), key);
    const auto claim = [&](bool replace) {
      return cache->Claim(key, tenant, epoch, call.request.received_at, fresh, replace);
    };
    if (const auto found = claim(refresh); found != fresh) {
      // A hit never reaches the engine's look-up, which would hear of another server's erasure.
      if (model.engine.RecheckErasureEpoch(tenant) != epoch) continue;
      if (join(*found, kHit)) return;
      claim(/*replace=*/true);
    }
    // Another client can have joined and left again since the claim, which ends a generation.
    if (join(*fresh, refresh ? kBypass : kMiss)) return fresh->Start(std::move(submission));
  }
}

}  // namespace kvkeep
