#include "lib/engine/loop.h"

#include <algorithm>
#include <functional>
#include <optional>
#include <utility>

#include "lib/base/check.h"
#include "lib/cache/retention.h"
#include "lib/engine/step_outputs.h"

namespace kvkeep {
namespace {

// The scheduler bounds the queue, since only it knows whom to refuse. This bounds what may pile up
// beyond that during one step.
constexpr int64_t kMaxSurplusArrivals = 4096;
constexpr std::chrono::milliseconds kMaxRetention = std::chrono::years(10);  // Lest time overflow.

// For deferred choices, beside a short step and with no step to wait for.
constexpr Instant::duration kLeastChoiceTime = std::chrono::microseconds(200);
constexpr Instant::duration kIdleChoiceTime = std::chrono::milliseconds(2);

// 53 bits of each key, which every reader of JSON keeps exactly.
std::vector<uint64_t> BlockIdsOf(const Sequence& sequence, const Layout& layout) {
  std::vector<uint64_t> ids;
  const size_t computed = sequence.num_computed_tokens() / layout.block_tokens();
  for (const Digest& key : sequence.chain_keys()) {
    if (ids.size() < computed) ids.push_back(DigestHash()(key) >> 11);
  }
  return ids;
}

}  // namespace

Engine::Loop::Loop(Executor& executor, const EngineOptions& options, int32_t max_model_len,
                   PageArena arena, TierBackends backends, const HistoryLimits& limits)
    : executor_(executor),
      options_(options),
      vocab_size_(executor.info().vocab_size),
      max_model_len_(max_model_len),
      bounds_(executor.info(), options),
      mailbox_(kMaxSurplusArrivals + options.admission.max_waiting_requests),
      pages_(std::move(arena)),
      cache_(executor.info().layout, options.kv_cache_bytes, pages_,
             options.eviction_policy == EvictionPolicyKind::kLru
                 ? MakeLruPolicy()
                 : MakeLearnedPolicy(limits.evicted_keys)),
      deferred_(backends.now,
                [this](RequestId id, std::span<const float> logits, Instant until) {
                  return DecodeOne(*scheduler_.Find(id), logits, until);
                }),
      tiering_(executor.info(), options, std::move(backends), cache_, pages_,
               {.wake = [this] { mailbox_.Wake(); },
                .on_retire =
                    [this](const std::shared_ptr<const Owner>& owner) {
                      mailbox_.Post([this, owner] { Retire(*owner); });
                    }}),
      explainer_(options, cache_.layout(), limits.prompt_bytes, tiering_,
                 std::bind_front(&Loop::MakeSequence, this)),
      scheduler_(cache_, {.max_running = options.max_num_seqs,
                          .step_tokens = options.max_num_batched_tokens,
                          .admission = options.admission,
                          .on_admit =
                              [this](Job& job) {
                                clients_.at(job.id()).ForEachListener(
                                    std::mem_fn(&RequestListener::Admitted));
                              },
                          .on_preempt = [this](Job& job) { tiering_.OnPreempted(job); }}) {
  cache_.set_rater([this](std::span<const BlockTable> tables) {
    return executor_.RateBlocks(StepViews().BuildTables(tables, cache_.pool(), pages_));
  });
  Report();
}

Engine::Loop::~Loop() {
  ReadMail();
  explainer_.AnswerDue(now_, /*all=*/true);
  while (!looking_up_.empty()) Add(std::move(looking_up_.extract(looking_up_.begin()).mapped()));
  while (!clients_.empty()) {
    End(*scheduler_.Find(clients_.begin()->first), FinishReason::kCancelled);
  }
  Report();
}

Result<RequestId> Engine::Loop::Submit(Request request) {
  if (!options_.admission.enable_priorities) request.priority = 0;
  Lookup lookup = tiering_.lookups().Start(request);
  return mailbox_.Submit(std::move(request), std::move(lookup));
}

Status Engine::Loop::Explain(Request request, Explainer::Callback done) {
  return explainer_.Ask(std::move(request), std::move(done)).map([this] { mailbox_.Wake(); });
}

void Engine::Loop::Cancel(RequestId id) {
  mailbox_.Post([this, id] {
    if (auto entry = looking_up_.extract(id)) Add(std::move(entry.mapped()));
    for (auto next = clients_.lower_bound(id);
         next != clients_.end() && next->second.request_id == id;) {
      End(*scheduler_.Find((next++)->first), FinishReason::kCancelled);
    }
  });
}

void Engine::Loop::Erase(const std::optional<std::string>& tenant, Erasures::Callback done) {
  mailbox_.Post([this, retired = tiering_.ReplaceSecrets(tenant), done = std::move(done)] {
    for (const auto& owner : retired) Retire(*owner);
    tiering_.erasures().Watch(done, now_);
  });
}

void Engine::Loop::ResetPrefixCache(std::function<void()> done) {
  mailbox_.Post([this, done = std::move(done)] {
    tiering_.ResetMemory();
    explainer_.history().Clear();
    Report();
    done();
  });
}

bool Engine::Loop::Step(Instant now) {
  // A step that computes is followed at once by the next, so the gap between them is its time.
  tiering_.ObserveStep(std::exchange(last_step_tokens_, 0), now - now_);
  now_ = now;
  cache_.pool().set_time(now);
  ReadMail();
  tiering_.BeginStep(now);
  explainer_.AnswerDue(now);
  scheduler_.Admit(now);
  while (const auto refusal = scheduler_.NextRefusal(now)) End(*refusal->job, refusal->reason);
  tiering_.StartLoads(scheduler_.running(), now);
  const StepPlan plan = scheduler_.Plan();
  if (plan.stuck != nullptr) End(*plan.stuck, FinishReason::kLength);
  Report();
  tiering_.erasures().ReportDue(now);
  if (plan.chunks.empty()) {
    if (!deferred_.Continue(kIdleChoiceTime)) return plan.stuck != nullptr;
  } else {
    const Instant start = deferred_.now();
    Execute(plan.chunks);
    deferred_.Continue(std::max((deferred_.now() - start) / 4, kLeastChoiceTime));
  }
  Report();
  return true;
}

void Engine::Loop::WaitForWork(const std::stop_token& stop, Instant now) {
  std::optional<Instant> until = tiering_.NextDeadline(now);
  if (!looking_up_.empty()) {
    until = std::clamp(tiering_.lookups().DueAt(looking_up_.begin()->second.lookup), now,
                       std::max(now, *until));
  }
  if (const std::optional<Instant> due = explainer_.NextDeadline()) {
    until = std::min(std::max(*due, now), until.value_or(Instant::max()));
  }
  mailbox_.WaitForMail(stop, until);
}

void Engine::Loop::ReadMail() {
  Mailbox::Mail mail = mailbox_.Take(now_);
  for (Mailbox::Arrival& arrival : mail.arrivals) looking_up_[arrival.id] = std::move(arrival);
  AddThoseDue();
  for (const std::function<void()>& command : mail.commands) command();
}

void Engine::Loop::AddThoseDue() {
  for (auto next = looking_up_.begin(); next != looking_up_.end();) {
    const auto entry = next++;
    if (tiering_.lookups().DueAt(entry->second.lookup) <= now_) {
      Add(std::move(looking_up_.extract(entry).mapped()));
    }
  }
}

void Engine::Loop::Add(Mailbox::Arrival arrival) {
  auto& [id, request, lookup] = arrival;
  tiering_.lookups().Finish(lookup, now_);
  const auto prompt_tokens = static_cast<int32_t>(request.prompt.size());
  const auto replies = static_cast<int32_t>(1 + request.forks.size());
  const int32_t room_tokens = bounds_.MaxModelLen(request.context_bound) - prompt_tokens;
  const JobShape shape{.max_tokens = std::min(request.max_tokens, room_tokens),
                       .width = request.beam_decoder ? request.beam_decoder->width()
                                                     : std::min(replies, options_.max_num_seqs),
                       .needs_width = request.beam_decoder != nullptr};
  Ticket ticket{.id = id,
                .priority = request.priority,
                .tenant = std::move(request.tenant),
                .arrived_at = lookup.received_at,
                .weight = prompt_tokens,
                .group = std::move(request.group),
                .count = std::max(replies, shape.width)};
  Sequence sequence = MakeSequence(request, lookup);
  tiering_.Add(scheduler_.Add(Job(std::move(ticket), std::move(sequence), shape)),
               std::move(lookup));
  clients_[id] = {id, std::move(request.decoder), std::move(request.beam_decoder),
                  std::move(request.forks), request.retention};
}

Sequence Engine::Loop::MakeSequence(Request& request, const Lookup& lookup) {
  Sequence sequence(cache_, tiering_.lookups().ScopeOf(lookup, request.cache_salt),
                    std::move(request.prompt), bounds_.ScheduleOf(request.context_bound));
  for (const int32_t position : request.resume_points) sequence.AddResumePoint(position);
  return sequence;
}

void Engine::Loop::Retire(const Owner& owner) {
  tiering_.Retire(owner);
  explainer_.history().Forget(owner.cache_owner().id);
}

void Engine::Loop::Execute(std::span<const Chunk> plan) {
  const auto logits = executor_.Execute(views_.Build(plan, cache_.pool(), pages_));
  ++stats_.steps;
  if (!logits) {
    for (const Chunk& chunk : plan) End(*chunk.job, FinishReason::kFailed, logits.error().message);
    return;
  }
  Logits unread = *logits;
  size_t sequences = 0;
  for (const auto& [job, tokens] : plan) {
    const size_t branches = job->branches().size();
    const size_t rows = job->WantsLogitsAfter(tokens) ? branches : 0;
    KVKEEP_CHECK(unread.size() >= rows);
    const Logits own = std::exchange(unread, unread.subspan(rows)).first(rows);
    const Status sound = CheckStepOutputs(executor_, sequences, branches, own);
    sequences += branches;
    last_step_tokens_ += static_cast<int32_t>(tokens * branches);
    if (!sound) {  // Before the commit, so that none of these tokens is cached.
      End(*job, FinishReason::kFailed, sound.error().message);
      continue;
    }
    const int32_t first = job->sequence().num_computed_tokens();
    stats_.recomputed_tokens += job->Commit(tokens, now_);
    tiering_.OnComputed(*job, first);
    if (!own.empty()) Decode(*job, own);
  }
  stats_.computed_tokens += last_step_tokens_;
}

void Engine::Loop::Decode(Job& job, Logits logits) {
  Client& client = clients_.at(job.id());
  if (job.generated_tokens() == 0) {
    client.ForEachListener([&](RequestListener& each) { each.Prefilled(job.CachedTokens()); });
    stats_.prefix_cache_queries += job.prompt_tokens();
    stats_.prefix_cache_hits += job.CachedTokens();
    explainer_.OnPrefilled(job, now_);
  }
  if (client.beam_decoder) return DecodeBeams(job, logits);

  std::vector<Job*> jobs = {&job};
  const int32_t places = job.shape().width;
  for (std::unique_ptr<Decoder>& decoder : std::exchange(client.forks, {})) {
    const RequestId id{static_cast<uint64_t>(job.id()) + jobs.size()};
    jobs.push_back(&scheduler_.Fork(job, id, /*has_place=*/std::ssize(jobs) < places));
    tiering_.AddFork(job, *jobs.back());
    clients_[id] = {
        .request_id = job.id(), .decoder = std::move(decoder), .retention = client.retention};
  }
  for (Job* each : jobs) {
    if (!DecodeOne(*each, logits.front(), Instant::min()))
      deferred_.Add(each->id(), logits.front());
  }
}

// False if the decoder needs more time.
bool Engine::Loop::DecodeOne(Job& job, std::span<const float> logits, Instant until) {
  const std::optional<Decoder::Choice> choice =
      clients_.at(job.id()).decoder->NextBy(logits, until);
  job.set_choosing(!choice);
  if (!choice) return false;
  if (!IsToken(choice->token)) {
    End(job, FinishReason::kFailed, "the decoder chose a token outside the vocabulary");
    return true;
  }
  job.sequence().Append(choice->token);
  ++stats_.generated_tokens;
  if (choice->stop || job.generated_tokens() == job.shape().max_tokens) {
    End(job, choice->stop ? FinishReason::kStop : FinishReason::kLength);
  }
  return true;
}

void Engine::Loop::DecodeBeams(Job& job, Logits logits) {
  std::vector<Branch> next = clients_.at(job.id()).beam_decoder->Next(logits);
  if (next.empty()) return End(job, FinishReason::kStop);
  const bool valid = std::ranges::all_of(next, [&](const Branch& branch) {
    return IsToken(branch.token) && branch.parent >= 0 && branch.parent < std::ssize(logits);
  });
  if (!valid || std::ssize(next) > job.shape().width) {
    return End(job, FinishReason::kFailed, "the decoder chose branches that cannot be");
  }
  stats_.generated_tokens += std::ssize(next);
  job.Continue(std::move(next));
  if (job.generated_tokens() == job.shape().max_tokens) End(job, FinishReason::kLength);
}

void Engine::Loop::End(Job& job, FinishReason reason, std::string error) {
  const int32_t retained_tokens = Retain(job, clients_.at(job.id()).retention);
  endings_.emplace_back(
      std::move(clients_.extract(job.id()).mapped()),
      Outcome{.reason = reason,
              .prompt_tokens = job.prompt_tokens(),
              .cached_tokens = job.CachedTokens(),
              .restored_tokens = tiering_.RestoredTokens(job),
              .completion_tokens = job.generated_tokens(),
              .preemptions = job.preemptions(),
              .error = std::move(error),
              .dropped_tokens = job.DroppedTokens(),
              .retained_tokens = retained_tokens,
              .block_ids = options_.report_block_ids ? BlockIdsOf(job.sequence(), cache_.layout())
                                                     : std::vector<uint64_t>()});
  explainer_.OnEnded(job, now_);
  deferred_.Remove(job.id());
  tiering_.Remove(job);
  scheduler_.Remove(job, reason == FinishReason::kStop || reason == FinishReason::kLength);
}

int32_t Engine::Loop::Retain(const Job& job, const CacheRetention& retention) {
  if (retention.time.count() <= 0 || retention.tokens <= 0) return 0;
  return RetainPrefix(cache_, job.sequence(), job.prompt_tokens(), retention.tokens,
                      now_ + std::min(retention.time, kMaxRetention));
}

// Statistics go first, so that a client that has its answer also sees its blocks released.
void Engine::Loop::Report() {
  const BlockPool& pool = cache_.pool();
  stats_.requests_running = static_cast<int32_t>(scheduler_.running().size());
  stats_.requests_waiting = scheduler_.num_waiting() + static_cast<int32_t>(looking_up_.size());
  stats_.background_waiting = scheduler_.NumBackgroundWaiting();
  for (const auto& [id, arrival] : looking_up_) {
    if (arrival.request.priority > 0) ++stats_.background_waiting;
  }
  stats_.background_paused = scheduler_.background_paused();
  stats_.swaps = tiering_.swaps();
  stats_.preemptions = scheduler_.preemptions();
  stats_.capacity_bytes = pool.capacity_bytes();
  stats_.free_bytes = pool.free_bytes();
  stats_.cached_bytes = pool.cached_bytes();
  stats_.held_bytes = pool.held_bytes();
  stats_.retained_bytes = pool.retained_bytes();
  stats_.unfilled_bytes = scheduler_.UnfilledBytes();
  stats_.tiers = tiering_.stats();
  stats_.missed_tokens = explainer_.missed_tokens();
  mailbox_.Publish(stats_);
  for (const auto& [client, outcome] : std::exchange(endings_, {})) {
    client.ForEachListener([&](RequestListener& listener) { listener.Finish(outcome); });
  }
}

}  // namespace kvkeep
