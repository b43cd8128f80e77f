// kvkeep serve
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <set>
#include <thread>

#include "cli/command.h"
#include "cli/kv_events_flag.h"
#include "cli/listener.h"
#include "cli/resources.h"
#include "cli/serve_flags.h"
#include "kvkeep/engine.h"
#include "lib/attention/numerics.h"
#include "lib/base/units.h"
#include "lib/cache/drop_schedule.h"
#include "server/api/cache/cache_routes.h"
#include "server/api/routes.h"
#include "server/generation/response_cache.h"
#include "server/generation/response_store.h"
#include "server/llama/model.h"
#include "server/monitor/request_log.h"
#include "server/monitor/request_metrics.h"
#include "server/text/utf8.h"
#include "server/text/word_memos.h"
#include "tools/pull/pull.h"

namespace kvkeep {
namespace {

// Members borrow those above them.
struct LoadedModel {
  std::unique_ptr<Model> model;
  std::unique_ptr<Executor> executor;
  std::unique_ptr<Engine> engine;
};

void LogCapacity(const ServeFlags& flags, const LoadedModel& loaded) {
  const ModelInfo& info = loaded.executor->info();
  const int64_t bytes = loaded.engine->stats().capacity_bytes;
  spdlog::info("KV cache: {}, in which {} fit, in blocks of {}; prefix caching is {}",
               FormatByteSize(bytes), DescribeRoom(info.layout, bytes), info.layout.block_tokens(),
               flags.engine.enable_prefix_caching ? "on" : "off");
  if (info.layout.has_state()) {
    spdlog::info(
        "Recurrent state: {} of the KV cache for each running sequence and each checkpoint",
        FormatByteSize(info.layout.StateBytes()));
  }
  const int32_t trained = loaded.model->trained_context();
  const int32_t wanted = flags.max_model_len > 0 ? flags.max_model_len : trained;
  const int32_t served = loaded.engine->max_model_len();
  if (served < wanted) {
    spdlog::warn("Context: {} tokens, not {}, because no more fit; raise --kv-cache-memory", served,
                 wanted);
  } else {
    spdlog::info(
        "Context: {} tokens{}", served,
        served < trained ? fmt::format(", of the model's {}, by --max-model-len", trained) : "");
  }
  if (const DropSchedule schedule(flags.engine.context_bound, info.layout.block_tokens(),
                                  info.rating_id);
      schedule.drops()) {
    spdlog::info("Bounded context (lossy): a request keeps at most {} tokens, chosen by {}",
                 schedule.PositionOf(0), schedule.chooses() ? "rating" : "position");
    if (schedule.sink_blocks() == 0) {
      spdlog::warn("With --kv-sinks 0 the first tokens are dropped, which ruins most models");
    }
  } else if (flags.engine.context_bound != ContextBound()) {
    spdlog::warn("--kv-sinks does nothing without --kv-window or --kv-budget");
  }
  if (loaded.model->expands_latent()) {
    spdlog::warn(
        "This model has latent attention (MLA), but llama.cpp expands it for this file, so whole "
        "keys and values are stored. A DeepSeek GGUF with attn_k_b and attn_v_b tensors, as "
        "llama.cpp now converts them, stores only the latent");
  }
  const GenerationDefaults defaults = loaded.model->generation_defaults();
  if (!defaults.applied.empty()) {
    spdlog::info("The model's defaults: {}", fmt::join(defaults.applied, ", "));
  }
  if (!defaults.ignored.empty()) {
    spdlog::warn("Defaults that kvkeep cannot apply: {}", fmt::join(defaults.ignored, ", "));
  }
  spdlog::info("Working memory: up to {}, besides weights and KV cache",
               FormatByteSize(loaded.model->working_bytes()));
  spdlog::info("Numerics fingerprint: {}, on {}", info.numerics_id, kernels::TargetName());
}

Result<LoadedModel> LoadModel(const ServeFlags& flags, EngineOptions options) {
  kernels::UseTarget(flags.instruction_set);
  const Result<std::filesystem::path> gguf = PullModel(flags.model);
  if (!gguf) return Fail(gguf.error());
  auto model = Model::Load(*gguf, UsableMemoryBytes());
  if (!model) return Fail(model.error());
  const int64_t weight_bytes = (*model)->weight_bytes();
  if (Status fits = CheckMemory(flags, weight_bytes); !fits) return Fail(fits.error());
  const int32_t threads = flags.threads > 0 ? flags.threads : UsableCores(AllowedCpus());
  spdlog::info("Model: {}, {} of weights; threads: {}", gguf->string(),
               FormatByteSize(weight_bytes), threads);

  options.kv_cache_bytes = flags.kv_cache_bytes.value_or(
      DefaultKvCacheBytes(UsableMemoryBytes() - OtherCacheBytes(flags), weight_bytes));
  ExecutorOptions executor_options{.threads = threads,
                                   .block_tokens = flags.block_tokens,
                                   .max_step_tokens = options.max_num_batched_tokens,
                                   .max_step_sequences = options.max_num_seqs,
                                   .max_model_len = flags.max_model_len,
                                   .kv_cache_bytes = options.kv_cache_bytes};
  auto executor = ChooseKvFormats(**model, flags.kv, executor_options, options.numerics_id)
                      .and_then([&](quality::Formats formats) {
                        executor_options.kv_formats = std::move(formats);
                        return (*model)->CreateExecutor(executor_options);
                      });
  if (!executor) return Fail(executor.error());
  auto engine = Engine::Create(**executor, options);
  if (!engine && engine.error().field == "context_bound") {
    return Fail(
        engine.error().code,
        fmt::format("--kv-{}: {}", options.context_bound.budget_tokens > 0 ? "budget" : "window",
                    engine.error().message));
  }
  if (!engine) return Fail(engine.error());
  LogTiers(options, (*executor)->info());
  return LoadedModel{std::move(*model), std::move(*executor), std::move(*engine)};
}

std::unique_ptr<ResponseCache> MakeResponseCache(const ServeFlags& flags) {
  if (flags.response_cache_bytes.value_or(0) == 0) return nullptr;
  const std::chrono::milliseconds ttl = flags.response_cache_ttl;
  return std::make_unique<ResponseCache>(
      *flags.response_cache_bytes,
      flags.tiers.ttl.count() > 0 ? std::min(ttl, flags.tiers.ttl) : ttl);
}

int64_t StoredResponsesBytes(const ServeFlags& flags) {
  constexpr int64_t kDefaultBytes = int64_t{256} << 20;
  // With prefix caching off, nothing of a prompt outlives its request unless a flag asks for it.
  return flags.stored_responses_bytes.value_or(flags.engine.enable_prefix_caching ? kDefaultBytes
                                                                                  : 0);
}

// ApplyTenants gives it its size.
std::unique_ptr<ResponseStore> MakeResponseStore(const ServeFlags& flags, const Engine& engine) {
  if (StoredResponsesBytes(flags) == 0) return nullptr;
  return std::make_unique<ResponseStore>(0, flags.tiers.ttl,
                                         std::bind_front(&Engine::ErasureEpoch, &engine));
}

// For the parts that do not look a tenant up with each request.
void ApplyTenants(const ServeFlags& flags, const ServedModel& model) {
  std::set<std::string> names;
  for (const Tenant& tenant : model.tenants.all()) {
    model.engine.SetCacheQuota(tenant.name, tenant.cache_quota_bytes);
    names.insert(tenant.name);
  }
  model.metrics.AddTenants(model.tenants);
  if (model.response_store == nullptr) return;
  model.response_store->Repartition(names, StoredResponsesBytes(flags) / std::ssize(names),
                                    Engine::Clock::now());
}

// Frees the replies, responses and words that have expired, or that another server has erased,
// while no request comes to do it.
void SweepServerCaches(const ServedModel& model, const std::stop_token& stop) {
  const auto epoch_of = [&](std::string_view tenant) { return model.engine.ErasureEpoch(tenant); };
  std::mutex mutex;
  std::condition_variable_any timer;
  std::unique_lock lock(mutex);
  while (
      !timer.wait_for(lock, stop, std::chrono::seconds(1), [&] { return stop.stop_requested(); })) {
    if (model.response_cache != nullptr) model.response_cache->DropErased(epoch_of);
    if (model.response_store != nullptr) model.response_store->Sweep(Engine::Clock::now());
    if (model.word_memos != nullptr) model.word_memos->Sweep(Engine::Clock::now(), epoch_of);
  }
}

// Returns after a drain, when the tiers have been flushed. Fails if one has an erasure left to do.
Status Run(const ServeFlags& flags, const ChatOptions& chat, Listener& listener,
           const RequestLog* log, KvEventPublisher* kv_events, WarmFile warm, LoadedModel loaded) {
  const Vocabulary& vocabulary = loaded.model->vocabulary();
  PromptBuilder prompts(vocabulary, loaded.engine->max_model_len(), chat);
  prompts.set_model_has_state(loaded.engine->layout().has_state());
  if (const Status ready = prompts.chat().Prepare(); !ready) {
    if (ready.error().code == ErrorCode::kUnsupported) return ready;
    spdlog::warn("Chat is unavailable, but completions work: {}", ready.error().message);
  }
  RequestMetrics metrics(listener.tenants(), loaded.engine->max_model_len());
  const std::unique_ptr<ResponseCache> response_cache = MakeResponseCache(flags);
  const auto response_store = MakeResponseStore(flags, *loaded.engine);
  WordMemos word_memos(flags.tiers.ttl);
  const ServedModel model{
      .name = ToValidUtf8(flags.served_model_name.empty() ? flags.model : flags.served_model_name),
      .vocabulary = vocabulary,
      .prompts = prompts,
      .engine = *loaded.engine,
      .tenants = listener.tenants(),
      .metrics = metrics,
      .response_cache = response_cache.get(),
      .log = log,
      .max_step_time = flags.max_step_time,
      .word_memos = flags.engine.enable_prefix_caching ? &word_memos : nullptr,
      .defaults = loaded.model->generation_defaults(),
      .response_store = response_store.get(),
      .kv_events = kv_events};
  // The engine's last calls reach all of the above, so it must go before them.
  const std::unique_ptr<Engine> engine = std::move(loaded.engine);

  ApplyTenants(flags, model);
  if (Status warming = StartWarming(model, std::move(warm)); !warming) return warming;
  std::jthread engine_thread([&](const std::stop_token& stop) { engine->Run(stop); });
  const std::jthread sweeper([&](const std::stop_token& stop) { SweepServerCaches(model, stop); });
  listener.Serve(MakeService(model), model.name, [&] {
    ApplyTenants(flags, model);
    if (kv_events != nullptr) {
      SetKvEventTenants(*kv_events, model.tenants.all());
      // No request has this id. It wakes an idle engine, whose step withdraws those that opted out.
      engine->Cancel(RequestId{UINT64_MAX});
    }
    RecheckRemoteCertificates(flags.tiers);
  });
  engine_thread.request_stop();
  engine_thread.join();
  return engine->FinishErasures();
}

Status Serve(const ServeFlags& flags) {
  if (Status checked = CheckFlags(flags); !checked) return checked;
  EngineOptions options = flags.engine;
  options.admission = flags.admission.options();
  if (flags.eviction_policy == "lru") options.eviction_policy = EvictionPolicyKind::kLru;
  if (Status applied = ApplyTierFlags(flags.tiers, options); !applied) return applied;
  // These come first, so that their faults are reported before a long download.
  const Result<ChatOptions> chat = LoadChatOptions(flags.chat);
  if (!chat) return Fail(chat.error());
  Result<WarmFile> warm = flags.warm_file.empty() ? WarmFile() : ReadWarmFile(flags.warm_file);
  if (!warm) return Fail(warm.error());
  const auto events = OpenKvEvents(flags.kv_events_config, flags.listen.host, flags.tiers.ttl);
  if (!events) return Fail(events.error());
  options.kv_event_sink = events->get();
  const auto listener =
      Listener::Start(flags.listen, options.max_num_seqs + options.admission.max_waiting_requests);
  if (!listener) return Fail(listener.error());
  const auto log = flags.request_log.empty()
                       ? std::unique_ptr<RequestLog>()
                       : RequestLog::Open(flags.request_log, !flags.tiers.store_socket.empty());
  if (!log) return Fail(log.error());
  options.report_block_ids = *log != nullptr;

  for (const Tenant& tenant : (*listener)->tenants().all()) {
    options.cache_quota_bytes[tenant.name] = tenant.cache_quota_bytes;
  }
  if (*events) SetKvEventTenants(**events, (*listener)->tenants().all());
  return LoadModel(flags, std::move(options)).and_then([&](LoadedModel loaded) {
    LogCapacity(flags, loaded);
    return Run(flags, *chat, **listener, log->get(), events->get(), std::move(*warm),
               std::move(loaded));
  });
}

}  // namespace

Command ServeCommand() {
  const auto flags = std::make_shared<ServeFlags>();
  return {.name = "serve",
          .help = "Serve a model through OpenAI's and Anthropic's APIs",
          .arguments = ServeArguments(*flags),
          .run = [flags] { return Serve(*flags); }};
}

}  // namespace kvkeep
