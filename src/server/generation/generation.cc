#include "server/generation/generation.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

#include "server/chat/reply_decoder.h"
#include "server/text/resume_points.h"

namespace kvkeep {
namespace {

// Twice its size, since strings and vectors grow by doubling.
int64_t BytesToKeep(const ReplyPart& part) {
  size_t bytes = part.stop_string.size() + (part.outcome ? sizeof(ReplyPart) : 0);
  for (const ReplySpan& span : part.spans) {
    // Any other span lengthens the last, or follows a call: as its arguments, or as text.
    bytes += span.text.size() + (span.kind == ReplySpan::Kind::kCall ? 3 * sizeof span : 0);
  }
  if (part.outcome) bytes += part.outcome->block_ids.size() * sizeof(uint64_t);
  for (const ScoredToken& token : part.tokens) {
    bytes += sizeof token + token.sample.top.size() * sizeof(TokenLogprob);
  }
  return static_cast<int64_t>(2 * bytes);
}

bool LeavesBlocksBehind(const Engine& engine, const GenerationRequest& request) {
  return request.context_bound.value_or(engine.options().context_bound).drops() ||
         std::ranges::any_of(engine.layout().groups(),
                             [](const LayerGroup& group) { return group.span != AttentionSpan{}; });
}

}  // namespace

std::vector<int32_t> ResumePointsFor(const ServedModel& model, const GenerationRequest& request,
                                     std::span<const Token> prompt) {
  if (!LeavesBlocksBehind(model.engine, request)) return {};
  return FindResumePoints(model.vocabulary, prompt, request.system_text);
}

Generation::Generation(const ServedModel& model, const GenerationRequest& request,
                       std::optional<Keeper> keeper)
    : model_(model),
      keeper_(std::move(keeper)),
      kept_(request.num_choices()),
      unfinished_(request.num_choices()) {}

bool Generation::Join(const std::shared_ptr<ReplyWriter>& writer, const Responder& responder) {
  {
    const std::scoped_lock lock(mutex_);
    if (aborted_ || kept_.empty()) return false;
    if (is_open()) CatchUp(*writer);
    if (is_open() && unfinished_ == 0) return true;
    writers_.push_back(writer);
  }
  responder.OnAbandoned([self = shared_from_this(), writer] { self->Leave(writer.get()); });
  return true;
}

void Generation::Start(GenerationRequest request, const Call& call) {
  const auto group = request.prompts.size() > 1 ? std::make_shared<RequestGroup>() : nullptr;
  for (size_t prompt = 0; prompt < request.prompts.size(); ++prompt) {
    Request made = MakeRequest(request, prompt, call);
    made.group = group;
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

Request Generation::MakeRequest(GenerationRequest& request, size_t prompt, const Call& call) {
  const size_t first_choice = prompt * request.replies_per_prompt;
  const bool is_last = prompt + 1 == request.prompts.size();
  const ReplySink sink{
      .admitted = [self = shared_from_this(), is_last] { self->OnAdmitted(is_last); },
      .receive = [self = shared_from_this(), first_choice](
                     size_t choice,
                     ReplyPart part) { self->Receive(first_choice + choice, std::move(part)); }};
  Request made{.prompt = std::move(request.prompts[prompt]),
               .max_tokens = request.max_tokens,
               .priority = request.priority,
               .received_at = call.request.received_at,
               .tenant = call.tenant.name,
               .cache_salt = request.cache_salt,
               .context_bound = request.context_bound,
               .retention = request.retention};
  made.resume_points = ResumePointsFor(model_, request, made.prompt);
  if (request.beams) {
    made.beam_decoder = std::make_unique<BeamSearch>(
        model_.vocabulary, request.reply, *request.beams, request.replies_per_prompt, sink);
    return made;
  }
  ReplyOptions options = request.reply;
  for (int32_t choice = 0; choice < request.replies_per_prompt; ++choice) {
    (choice == 0 ? made.decoder : made.forks.emplace_back()) =
        std::make_unique<ReplyDecoder>(model_.vocabulary, options, made.prompt, choice, sink,
                                       model_.idle_threads->Of(call.tenant.name));
    // As in vLLM, choice i is what the seed plus i gives alone.
    std::optional<int64_t>& seed = options.sampling.seed;
    if (seed) seed = static_cast<int64_t>(static_cast<uint64_t>(*seed) + 1);
  }
  return made;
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
  if (!keeper_) kept_.clear();
  if (unfinished_ == 0) writers_.clear();
}

void Generation::Receive(size_t choice, ReplyPart part) {
  const std::scoped_lock lock(mutex_);
  if (aborted_) return;
  if (part.outcome && !IsComplete(part.outcome->reason)) return Abort(*part.outcome);
  if (keeper_ && !keeper_->reserve(*this, BytesToKeep(part))) StopKeeping();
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
  if (keeper_) std::exchange(keeper_, std::nullopt)->forget(*this);
  if (is_open()) kept_.clear();
}

void Generation::Abort(const Outcome& outcome) {
  if (std::exchange(aborted_, true)) return;
  if (outcome.reason == FinishReason::kFailed) spdlog::error("The model failed: {}", outcome.error);
  StopKeeping();
  for (const RequestId id : ids_) model_.engine.Cancel(id);
  for (const auto& writer : std::exchange(writers_, {})) writer->Fail(outcome);
}

}  // namespace kvkeep
