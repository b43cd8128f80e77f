#include "kvkeep/engine.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "lib/engine/factory.h"
#include "lib/engine/loop.h"
#include "lib/manager/bound_rules.h"
#include "lib/manager/shared_constants.h"

namespace kvkeep {
namespace {

constexpr std::chrono::years kMaxTime{10};
constexpr size_t kMaxNumericsIdChars = 16;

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
  const AdmissionOptions& admission = options.admission;
  if (!(admission.watermark > 0 && admission.watermark <= 1) ||
      admission.max_waiting_requests < 0 ||
      std::max(admission.max_queue_time, admission.aging_time) > kMaxTime) {
    return Fail(ErrorCode::kInvalidArgument, "an option of admission is out of range", "admission");
  }
  const TierOptions& tiers = options.tiers;
  if (!options.enable_prefix_caching &&
      (tiers.ram_bytes != 0 || !tiers.disk_directory.empty() || !tiers.remote_url.empty())) {
    return Fail(ErrorCode::kInvalidArgument, "cache tiers need prefix caching",
                "enable_prefix_caching");
  }
  if (options.cache_ttl.count() < 0 || options.cache_ttl > kMaxTime) {
    return Fail(ErrorCode::kInvalidArgument, "cache_ttl must be from 0 to 10 years", "cache_ttl");
  }
  if (!(options.max_retained_share >= 0 && options.max_retained_share <= 1)) {
    return Fail(ErrorCode::kInvalidArgument, "max_retained_share must be from 0 to 1",
                "max_retained_share");
  }
  if (options.numerics_id.size() > kMaxNumericsIdChars) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("numerics_id is longer than {} characters", kMaxNumericsIdChars),
                "numerics_id");
  }
  return {};
}

Status CheckDecoders(const Request& request, int32_t max_num_seqs) {
  const bool whole =
      request.beam_decoder
          ? !request.decoder && request.forks.empty()
          : request.decoder && std::count(request.forks.begin(), request.forks.end(), nullptr) == 0;
  if (!whole) {
    return Fail(ErrorCode::kInvalidArgument, "There must be a decoder, or only a beam decoder.",
                "decoder");
  }
  if (request.beam_decoder &&
      (request.beam_decoder->width() < 1 || request.beam_decoder->width() > max_num_seqs)) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("A beam search may have from 1 to {} beams.", max_num_seqs),
                "beam_decoder");
  }
  return {};
}

Status CheckRequest(const Request& request, const BoundRules& bounds, int32_t vocab_size) {
  if (Status valid = bounds.Check(request.context_bound); !valid) return valid;
  const int32_t max_model_len = bounds.MaxModelLen(request.context_bound);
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
      request.prompt, [&](Token token) { return token < 0 || token >= vocab_size; });
  if (outside != request.prompt.end()) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("prompt[{}] is not a token id from 0 to {}.",
                            outside - request.prompt.begin(), vocab_size - 1),
                "prompt");
  }
  return {};
}

}  // namespace

Result<TierBackends> EngineFactory::OpenTiers(const ModelInfo& info, const EngineOptions& options) {
  if (Status valid = CheckOptions(options); !valid) return Fail(valid.error());
  return OpenBackends(
      options.tiers,
      {options.cache_ttl, ServedNumericsId(info, options).substr(0, kMaxNumericsIdChars)},
      SizeClassBytes(info.layout));
}

Result<std::unique_ptr<Engine>> Engine::Create(Executor& executor, const EngineOptions& options) {
  Result<TierBackends> backends = EngineFactory::OpenTiers(executor.info(), options);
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

  const BoundRules bounds(info, served);
  if (Status valid = bounds.Check(std::nullopt); !valid) return Fail(valid.error());
  const int32_t max_model_len = bounds.MaxModelLen(std::nullopt);
  if (max_model_len == 0) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("a KV cache of {} bytes is too small: one block of {} tokens takes {}",
                            options.kv_cache_bytes, info.layout.block_tokens(),
                            info.layout.PeakBytes(1, 1)),
                "kv_cache_bytes");
  }
  // Bytes that no mix of blocks can use would only ever count as free.
  int64_t unit_bytes = 0;
  for (const int64_t bytes : SizeClassBytes(info.layout)) unit_bytes = std::gcd(unit_bytes, bytes);
  served.kv_cache_bytes -= served.kv_cache_bytes % unit_bytes;
  Result<PageArena> arena = PageArena::Create(SizeClassBytes(info.layout), options.kv_cache_bytes);
  if (!arena) return Fail(arena.error());
  ShareKvConstants(info, options, backends, [&](std::string_view constants) {
    return executor.AdoptKvConstants(constants);
  });
  return std::unique_ptr<Engine>(new Engine(std::make_unique<Engine::Loop>(
      executor, served, max_model_len, std::move(*arena), std::move(backends), limits)));
}

void EngineFactory::CheckInvariants(const Engine& engine) {
  engine.loop_->pool().CheckInvariants();
}

Engine::Engine(std::unique_ptr<Loop> loop) : loop_(std::move(loop)) {}

Engine::~Engine() = default;

int32_t Engine::max_model_len() const { return loop_->max_model_len(); }

int32_t Engine::max_model_len(const ContextBound& bound) const {
  return loop_->bounds().Check(bound) ? loop_->bounds().MaxModelLen(bound) : 0;
}

const EngineOptions& Engine::options() const { return loop_->options(); }

const Layout& Engine::layout() const { return loop_->layout(); }

Result<RequestId> Engine::Submit(Request request) {
  const Status valid = CheckDecoders(request, options().max_num_seqs).and_then([&] {
    return CheckRequest(request, loop_->bounds(), loop_->vocab_size());
  });
  if (!valid) return Fail(valid.error());
  return loop_->Submit(std::move(request));
}

Status Engine::Explain(Request request, std::function<void(const Explanation&)> done) {
  return CheckRequest(request, loop_->bounds(), loop_->vocab_size()).and_then([&] {
    return loop_->Explain(std::move(request), std::move(done));
  });
}

void Engine::Cancel(RequestId id) { loop_->Cancel(id); }

void Engine::Erase(const std::string& tenant, std::function<void(const ErasureReport&)> done) {
  loop_->Erase(tenant, std::move(done));
}

void Engine::EraseAll(std::function<void(const ErasureReport&)> done) {
  loop_->Erase(std::nullopt, std::move(done));
}

Status Engine::FinishErasures() { return loop_->tiering().FinishErasures(kErasureWait); }

uint64_t Engine::ErasureEpoch(std::string_view tenant) const { return loop_->ErasureEpoch(tenant); }

uint64_t Engine::RecheckErasureEpoch(std::string_view tenant) {
  loop_->tiering().lookups().RecheckSecret(tenant);
  return ErasureEpoch(tenant);
}

void Engine::ResetPrefixCache(std::function<void()> done) {
  loop_->ResetPrefixCache(std::move(done));
}

EngineStats Engine::stats() const { return loop_->stats(); }

bool Engine::Step(Clock::time_point now) { return loop_->Step(now); }

void Engine::Run(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    if (!Step(Clock::now())) loop_->WaitForWork(stop, Clock::now());
  }
}

}  // namespace kvkeep
