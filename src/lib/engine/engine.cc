// The side of an engine that any thread may call: it checks what comes in, and posts it to the
// loop.
#include "kvkeep/engine.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "lib/engine/factory.h"
#include "lib/engine/loop.h"

namespace kvkeep {
namespace {

// OpenTiers checks the rest.
Status CheckOptions(const EngineOptions& options) {
  for (const auto& [name, value] :
       {std::pair<const char*, int64_t>{"kv_cache_bytes", options.kv_cache_bytes},
        {"max_num_seqs", options.max_num_seqs},
        {"max_num_batched_tokens", options.max_num_batched_tokens},
        {"max_queue_time", options.admission.max_queue_time.count()},
        {"aging_time", options.admission.aging_time.count()}}) {
    if (value <= 0) {
      return Fail(ErrorCode::kInvalidArgument,
                  fmt::format("{} must be positive, not {}", name, value), name);
    }
  }
  if (options.num_speculative_tokens < 0) {
    return Fail(ErrorCode::kInvalidArgument, "num_speculative_tokens must not be negative",
                "num_speculative_tokens");
  }
  const AdmissionOptions& admission = options.admission;
  if (!(admission.watermark > 0 && admission.watermark <= 1) ||
      admission.max_waiting_requests < 0 ||
      std::max(admission.max_queue_time, admission.aging_time) > kMaxDuration) {
    return Fail(ErrorCode::kInvalidArgument, "an option of admission is out of range", "admission");
  }
  return {};
}

Status CheckBound(const ModelInfo& info, const ContextBound& bound) {
  if (bound.drops() && info.layout.has_state()) {
    return Fail(
        ErrorCode::kUnsupported,
        fmt::format(
            "a {} cannot apply to a model with recurrent layers, whose state cannot drop tokens",
            bound.budget_tokens > 0 ? "budget" : "window"),
        "context_bound");
  }
  if (bound.budget_tokens > 0 && info.rating_id.empty()) {
    return Fail(ErrorCode::kUnsupported, "a budget needs an executor that rates blocks",
                "context_bound");
  }
  return CheckContextBound(bound);
}

DropSchedule ScheduleOf(const ModelInfo& info, const ContextBound& bound) {
  return {bound, info.layout.block_tokens(), info.rating_id};
}

// The served context: all of the model's if what the bound, which is valid, keeps fits the cache.
int32_t MaxModelLen(const ModelInfo& info, const EngineOptions& options,
                    const ContextBound& bound) {
  const DropSchedule schedule = ScheduleOf(info, bound);
  const int32_t longest = std::max(info.max_model_len, info.max_bounded_len);
  const int32_t step_tokens = options.max_num_batched_tokens;
  const int64_t bytes = options.kv_cache_bytes;
  if (schedule.drops() && schedule.PeakBytes(info.layout, longest, step_tokens) <= bytes)
    return longest;
  return info.layout.LongestSequence(bytes, step_tokens, info.max_model_len);
}

// Each beam has a recurrent state of its own, beside the one that they all start from.
int32_t MaxBeams(const Layout& layout, const EngineOptions& options) {
  if (!layout.has_state()) return options.max_num_seqs;
  const int64_t states = options.kv_cache_bytes / layout.StateBytes();
  return static_cast<int32_t>(std::clamp<int64_t>(states - 1, 1, options.max_num_seqs));
}

Status CheckDecoders(const Request& request, int32_t max_beams) {
  const bool whole =
      request.beam_decoder
          ? !request.decoder && request.forks.empty()
          : request.decoder && std::count(request.forks.begin(), request.forks.end(), nullptr) == 0;
  if (!whole) {
    return Fail(ErrorCode::kInvalidArgument, "There must be a decoder, or only a beam decoder.",
                "decoder");
  }
  if (request.prompt_scorer && request.prompt_scorer->width() < 1) {
    return Fail(ErrorCode::kInvalidArgument, "A score must have a width of at least 1.",
                "prompt_scorer");
  }
  if (request.beam_decoder &&
      (request.beam_decoder->width() < 1 || request.beam_decoder->width() > max_beams)) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("A beam search may have from 1 to {} beams.", max_beams),
                "beam_decoder");
  }
  return {};
}

// Checks the request, moves its prompt into the result, and caps its reply at the end of the
// context.
Result<PrefixQuery> TakePrompt(Request& request, const ModelInfo& info,
                               const EngineOptions& options) {
  const ContextBound bound = request.context_bound.value_or(options.context_bound);
  if (Status valid = CheckBound(info, bound); !valid) return Fail(valid.error());
  const int32_t max_model_len = MaxModelLen(info, options, bound);
  if (request.max_tokens < 1) {
    return Fail(ErrorCode::kInvalidArgument, "max_tokens must be at least 1.", "max_tokens");
  }
  if (request.prompt.empty()) {
    return Fail(ErrorCode::kInvalidArgument, "The prompt is empty.", "prompt");
  }
  if (std::ssize(request.prompt) >= max_model_len) {
    return Fail(ErrorCode::kContextLengthExceeded,
                fmt::format("The maximum context length is {} tokens, but the prompt has {} tokens "
                            "and the reply needs at least one more.",
                            max_model_len, request.prompt.size()),
                "prompt");
  }
  const auto outside = std::ranges::find_if(
      request.prompt, [&](Token token) { return token < 0 || token >= info.vocab_size; });
  if (outside != request.prompt.end()) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("prompt[{}] is not a token id from 0 to {}.",
                            outside - request.prompt.begin(), info.vocab_size - 1),
                "prompt");
  }
  request.max_tokens =
      std::min<int32_t>(request.max_tokens, max_model_len - std::ssize(request.prompt));
  if (info.layout.has_state() && request.retention.time.count() > 0) {
    request.resume_points.push_back(request.retention.tokens);
  }
  return PrefixQuery{.tokens = std::move(request.prompt),
                     .tenant = request.tenant,
                     .cache_salt = std::move(request.cache_salt),
                     .schedule = ScheduleOf(info, bound),
                     .resume_points = std::move(request.resume_points),
                     .received_at = request.received_at};
}

KvManagerOptions ManagerOptionsOf(const EngineOptions& options, const HistoryLimits& limits = {}) {
  KvManagerOptions manager = CommonOptionsOf(options);
  manager.max_retained_share = options.max_retained_share;
  manager.evict_by_lru = options.eviction_policy == EvictionPolicyKind::kLru;
  manager.history = limits;
  manager.kv_event_sink = options.kv_event_sink;
  return manager;
}

}  // namespace

Status CheckContextBound(const ContextBound& bound) {
  for (const int32_t tokens : {bound.window_tokens, bound.sink_tokens, bound.budget_tokens}) {
    if (tokens < 0 || tokens > kMaxBoundTokens) {
      return Fail(ErrorCode::kInvalidArgument,
                  fmt::format("a window, sinks or a budget must be from 0 to {} tokens, not {}",
                              kMaxBoundTokens, tokens),
                  "context_bound");
    }
  }
  if (bound.budget_tokens > 0 && bound.budget_tokens <= bound.sink_tokens + bound.window_tokens) {
    return Fail(
        ErrorCode::kInvalidArgument,
        fmt::format("a budget of {} tokens must be more than the {} of its sinks and window",
                    bound.budget_tokens, bound.sink_tokens + bound.window_tokens),
        "context_bound");
  }
  return {};
}

std::string_view NameOf(MissReason reason) {
  static constexpr std::array kNames = {
      "never_seen",    "evicted",     "expired",       "diverged",
      "partial_block", "caching_off", "no_checkpoint", "checkpoint_evicted",
      "not_scored"};
  return kNames.at(static_cast<size_t>(reason));
}

HistoryLimits HistoryLimitsFor(const EngineOptions& options) {
  constexpr int64_t kWholeMib = 512;
  const int64_t disk_bytes = options.tiers.disk_directory.empty() ? 0 : options.tiers.disk_bytes;
  const int64_t mib = std::clamp<int64_t>(
      (options.kv_cache_bytes >> 20) + (options.tiers.ram_bytes >> 20) + (disk_bytes >> 20),
      kWholeMib / 32, kWholeMib);
  const HistoryLimits whole;
  return {.prompt_bytes = whole.prompt_bytes * mib / kWholeMib,
          .evicted_keys = whole.evicted_keys * mib / kWholeMib};
}

Result<std::unique_ptr<Engine>> Engine::Create(Executor& executor, const EngineOptions& options) {
  if (Status valid = CheckOptions(options); !valid) return Fail(valid.error());
  Result<TierBackends> backends = OpenTiers(executor.info(), ManagerOptionsOf(options));
  if (!backends) return Fail(backends.error());
  return EngineFactory::Create(executor, options, std::move(*backends), HistoryLimitsFor(options));
}

Result<std::unique_ptr<Engine>> EngineFactory::Create(Executor& executor,
                                                      const EngineOptions& options,
                                                      TierBackends backends,
                                                      const HistoryLimits& limits) {
  const ModelInfo& info = executor.info();
  EngineOptions served = options;
  served.max_num_batched_tokens = std::min(options.max_num_batched_tokens, info.max_step_tokens);
  served.max_num_seqs =
      std::min({options.max_num_seqs, info.max_step_sequences, served.max_num_batched_tokens});
  // A step leaves only the state after its last token, which a rejected draft would be.
  const int32_t rows = std::min(info.max_logit_rows, served.max_num_batched_tokens);
  served.num_speculative_tokens =
      info.layout.has_state() ? 0 : std::clamp(rows - 1, 0, options.num_speculative_tokens);

  if (Status valid = CheckBound(info, options.context_bound); !valid) return Fail(valid.error());
  if (MaxModelLen(info, served, options.context_bound) == 0) {
    return Fail(
        ErrorCode::kInvalidArgument,
        fmt::format("a KV cache of {} bytes is too small: one block of {} tokens{} takes {}",
                    options.kv_cache_bytes, info.layout.block_tokens(),
                    info.layout.has_state() ? ", with the recurrent state," : "",
                    info.layout.PeakBytes(1, 1)),
        "kv_cache_bytes");
  }
  // Bytes that no mix of blocks can use would only ever count as free.
  int64_t unit_bytes = 0;
  for (const int64_t bytes : SizeClassBytes(info.layout)) unit_bytes = std::gcd(unit_bytes, bytes);
  served.kv_cache_bytes -= served.kv_cache_bytes % unit_bytes;
  Result<PageArena> arena = PageArena::Create(SizeClassBytes(info.layout), options.kv_cache_bytes);
  if (!arena) return Fail(arena.error());
  const KvManagerOptions manager_options = ManagerOptionsOf(served, limits);
  ShareKvConstants(info, manager_options, backends, [&](std::string_view constants) {
    return executor.AdoptKvConstants(constants);
  });
  return std::unique_ptr<Engine>(new Engine(std::make_unique<Engine::Loop>(
      executor, served, manager_options, std::move(*arena), std::move(backends))));
}

void EngineFactory::CheckInvariants(const Engine& engine) {
  engine.loop_->manager().pool().CheckInvariants();
}

const KvManager& EngineFactory::ManagerOf(const Engine& engine) { return engine.loop_->manager(); }

Engine::Engine(std::unique_ptr<Loop> loop) : loop_(std::move(loop)) {}

Engine::~Engine() = default;

int32_t Engine::max_model_len() const { return max_model_len(options().context_bound); }

int32_t Engine::max_model_len(const ContextBound& bound) const {
  return CheckBound(loop_->info(), bound) ? MaxModelLen(loop_->info(), options(), bound) : 0;
}

const EngineOptions& Engine::options() const { return loop_->options(); }

const Layout& Engine::layout() const { return loop_->manager().layout(); }

Result<RequestId> Engine::Submit(Request request) {
  if (Status valid = CheckDecoders(request, MaxBeams(layout(), options())); !valid)
    return Fail(valid.error());
  if (!options().admission.enable_priorities) request.priority = 0;
  return TakePrompt(request, loop_->info(), options()).and_then([&](PrefixQuery query) {
    return loop_->mailbox().Submit(std::move(request),
                                   loop_->manager().StartLookup(std::move(query)));
  });
}

Status Engine::Explain(Request request, std::function<void(const Explanation&)> done) {
  return TakePrompt(request, loop_->info(), options()).and_then([&](PrefixQuery query) {
    // First, so that a flood of questions does not reach the remote tier.
    if (Status may = loop_->mailbox().MayAsk(query.tenant); !may) return may;
    Lookup lookup = loop_->manager().StartLookup(std::move(query), Recency::kKeep);
    return loop_->mailbox().Ask({std::move(lookup), std::move(done)});
  });
}

void Engine::Cancel(RequestId id) {
  loop_->mailbox().Post(std::bind_front(&Loop::Cancel, loop_.get(), id));
}

void Engine::Erase(const std::string& tenant, std::function<void(const ErasureReport&)> done) {
  loop_->manager().Erase(tenant, std::move(done));
}

void Engine::EraseAll(std::function<void(const ErasureReport&)> done) {
  loop_->manager().Erase(std::nullopt, std::move(done));
}

Status Engine::FinishErasures() { return loop_->manager().FinishErasures(); }

uint64_t Engine::ErasureEpoch(std::string_view tenant) const {
  return loop_->manager().ErasureEpoch(tenant);
}

uint64_t Engine::RecheckErasureEpoch(std::string_view tenant) {
  loop_->manager().RecheckErasure(tenant);
  return ErasureEpoch(tenant);
}

void Engine::SetCacheQuota(std::string_view tenant, int64_t bytes) {
  loop_->manager().SetQuota(tenant, std::max<int64_t>(bytes, 0));
}

void Engine::ResetPrefixCache(std::function<void()> done) {
  loop_->mailbox().Post(std::bind_front(&Loop::ResetPrefixCache, loop_.get(), std::move(done)));
}

EngineStats Engine::stats() const { return loop_->mailbox().stats(); }

bool Engine::Step(Clock::time_point now) { return loop_->Step(now); }

void Engine::Run(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    if (!Step(Clock::now())) loop_->WaitForWork(stop, Clock::now());
  }
}

}  // namespace kvkeep
