#include "lib/engine/loop.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "lib/base/check.h"

namespace kvkeep {
namespace {

// The scheduler bounds the queue, since only it knows whom to refuse. This bounds what may pile up
// beyond that during one step.
constexpr int64_t kMaxSurplusArrivals = 4096;

// For deferred choices, beside a short step and with no step to wait for.
constexpr Instant::duration kLeastChoiceTime = std::chrono::microseconds(200);
constexpr Instant::duration kIdleChoiceTime = std::chrono::milliseconds(2);

// 53 bits of each key, which every reader of JSON keeps exactly.
std::vector<uint64_t> BlockIdsOf(const Sequence& sequence) {
  std::vector<uint64_t> ids;
  const size_t computed = sequence.num_computed_tokens() / sequence.block_tokens();
  for (const Digest& key : sequence.chain_keys()) {
    if (ids.size() < computed) ids.push_back(DigestHash()(key) >> 11);
  }
  return ids;
}

// The request had `count` sequences of the executor's last step, from `first` on. `nan_rows` says
// of each of their rows of logits whether it has a NaN.
Status CheckStepOutputs(const Executor& executor, size_t first, size_t count,
                        std::span<const char> nan_rows) {
  for (size_t index = first; index < first + count; ++index) {
    if (Status status = executor.SequenceStatus(index); !status) return status;
  }
  if (std::ranges::count(nan_rows, true) == 0) return {};
  return Fail(ErrorCode::kUnsupported, "its logits are NaN");
}

}  // namespace

bool HasNan(std::span<const float> logits) {
  // Runs of a fixed length with no early exit, which compilers vectorise.
  constexpr size_t kRun = 256;
  for (; logits.size() >= kRun; logits = logits.subspan(kRun)) {
    const float* run = logits.data();
    int32_t found = 0;
    for (size_t i = 0; i < kRun / 2; ++i)
      found |= std::isunordered(run[i], run[i + kRun / 2]) ? -1 : 0;
    if (found != 0) return true;
  }
  return std::ranges::any_of(logits, [](float logit) { return std::isnan(logit); });
}

void Engine::Loop::Client::ForEachListener(
    const std::function<void(RequestListener&)>& visit) const {
  if (decoder) visit(*decoder);
  if (beam_decoder) visit(*beam_decoder);
  for (const std::unique_ptr<Decoder>& fork : forks) visit(*fork);
}

Engine::Loop::Loop(Executor& executor, const EngineOptions& options,
                   const KvManagerOptions& manager_options, PageArena arena, TierBackends backends)
    : executor_(executor),
      info_(executor.info()),
      options_(options),
      mailbox_(kMaxSurplusArrivals + options.admission.max_waiting_requests),
      pages_(std::move(arena)),
      choices_(executor, {.now = backends.now,
                          .on_accepted = std::bind_front(&Loop::AcceptDraftToken, this),
                          .on_chosen = std::bind_front(&Loop::AppendChoice, this)}),
      manager_(info_, manager_options, pages_, std::move(backends),
               {.wake = [this] { mailbox_.Wake(); },
                .rate_blocks = std::bind_front(&Executor::RateBlocks, &executor)}),
      scheduler_(manager_, {.max_running = options.max_num_seqs,
                            .step_tokens = options.max_num_batched_tokens,
                            .prompt_rows = PromptRowsInAStep(info_),
                            .draft_tokens = options.num_speculative_tokens,
                            .admission = options.admission,
                            .on_admit = [this](Job& job) {
                              clients_.at(job.id()).ForEachListener(&RequestListener::Admitted);
                            }}) {
  stats_.drafts.drafted_tokens.resize(options.num_speculative_tokens);
  stats_.drafts.accepted_tokens.resize(options.num_speculative_tokens);
  Report();
}

// Every request and question that was accepted is owed one answer.
Engine::Loop::~Loop() {
  ReadMail();
  AnswerQuestions(Instant::max());
  while (!looking_up_.empty()) Add(std::move(looking_up_.extract(looking_up_.begin()).mapped()));
  while (!clients_.empty()) {
    End(*scheduler_.Find(clients_.begin()->first), FinishReason::kCancelled);
  }
  Report();
}

// A request that is still looking up becomes a job first, so that all end in one way.
void Engine::Loop::Cancel(RequestId id) {
  if (auto entry = looking_up_.extract(id)) Add(std::move(entry.mapped()));
  for (auto next = clients_.lower_bound(id);
       next != clients_.end() && next->second.request_id == id;) {
    End(*scheduler_.Find((next++)->first), FinishReason::kCancelled);
  }
}

void Engine::Loop::ResetPrefixCache(const std::function<void()>& done) {
  manager_.ResetPrefixCache();
  Report();
  done();
}

bool Engine::Loop::Step(Instant now) {
  // A step that computes is followed at once by the next, so the gap between them is its time.
  manager_.ObserveStep(std::exchange(last_step_tokens_, 0), now - now_);
  now_ = now;
  manager_.set_time(now);
  ReadMail();
  manager_.Poll();
  AnswerQuestions(now);
  for (auto& [id, scores] : scoring_) scores.Recall(now);
  scheduler_.Admit(now);
  while (const auto refusal = scheduler_.NextRefusal(now)) End(*refusal->job, refusal->reason);
  for (const Job* job : scheduler_.running()) {
    // A load is planned for a sequence's known tokens, and a choosing job's are about to change.
    if (!job->is_choosing) manager_.StartLoad(job->kv);
  }
  const StepPlan plan = scheduler_.Plan();
  if (plan.stuck != nullptr) End(*plan.stuck, FinishReason::kLength);
  Report();
  manager_.ReportErasures();  // After the statistics that show them.
  if (plan.chunks.empty()) {
    if (!choices_.Continue(kIdleChoiceTime)) return plan.stuck != nullptr;
  } else {
    RunStep(plan);
  }
  Report();
  return true;
}

void Engine::Loop::WaitForWork(const std::stop_token& stop, Instant now) {
  Instant until = manager_.NextDeadline(now);
  if (!looking_up_.empty()) until = std::min(until, looking_up_.begin()->second.lookup.due_at());
  mailbox_.WaitForMail(stop, now, until);
}

void Engine::Loop::ReadMail() {
  Mailbox::Mail mail = mailbox_.Take(now_);
  for (Mailbox::Arrival& arrival : mail.arrivals) looking_up_[arrival.id] = std::move(arrival);
  for (auto next = looking_up_.begin(); next != looking_up_.end();) {
    const auto entry = next++;
    if (entry->second.lookup.due_at() <= now_) Add(std::move(looking_up_.extract(entry).mapped()));
  }
  for (const std::function<void()>& command : mail.commands) command();
}

void Engine::Loop::Add(Mailbox::Arrival arrival) {
  auto& [id, request, lookup] = arrival;
  const auto replies = static_cast<int32_t>(1 + request.forks.size());
  const JobShape shape{.max_tokens = request.max_tokens,
                       .width = request.beam_decoder ? request.beam_decoder->width()
                                                     : std::min(replies, options_.max_num_seqs),
                       .needs_width = request.beam_decoder != nullptr};
  Ticket ticket{.id = id,
                .priority = request.priority,
                .tenant = std::move(request.tenant),
                .arrived_at = lookup.received_at,
                .weight = std::ssize(lookup.query.tokens),
                .group = std::move(request.group),
                .count = std::max(replies, shape.width)};
  const SequenceGroup& kv = manager_.Allocate(static_cast<uint64_t>(id), std::move(lookup));
  if (request.prompt_scorer)
    scoring_.try_emplace(id, std::move(request.prompt_scorer), manager_, kv);
  scheduler_.Add({std::move(ticket), kv, shape});
  clients_[id] = {id, std::move(request.decoder), std::move(request.beam_decoder),
                  std::move(request.forks), request.retention};
}

void Engine::Loop::AnswerQuestions(Instant due_by) {
  for (auto& [lookup, done] : mailbox_.TakeQuestions(due_by)) {
    done(manager_.Explain(std::move(lookup)));
  }
}

void Engine::Loop::RunStep(const StepPlan& plan) {
  const Instant start = choices_.now();
  std::vector<GroupChunk> chunks;
  chunks.reserve(plan.chunks.size());
  for (const auto& [job, tokens] : plan.chunks) chunks.push_back({&job->kv, tokens, job->draft});
  const auto logits = executor_.Execute(manager_.MapPages(chunks, views_));
  const Instant::duration time = choices_.now() - start;
  ++stats_.steps;
  if (logits) {
    CompleteAll(plan.chunks, *logits);
  } else if (plan.draft_rows > 0) {  // They may be to blame, so it runs again without them.
    for (const Chunk& chunk : plan.chunks) chunk.job->skips_draft = true;
  } else {
    for (const Chunk& chunk : plan.chunks) {
      End(*chunk.job, FinishReason::kFailed, logits.error().message);
    }
  }
  choices_.Begin();
  const bool is_idle = std::ranges::all_of(scheduler_.running(), &Job::is_choosing);
  choices_.Continue(std::max(time / 4, is_idle ? kIdleChoiceTime : kLeastChoiceTime));
  scheduler_.EndStep(plan, time);
}

void Engine::Loop::CompleteAll(std::span<const Chunk> chunks, Logits logits) {
  std::vector<char> nan_rows(logits.size());
  executor_.ParallelFor(static_cast<int32_t>(logits.size()),
                        [&](int32_t row) { nan_rows[row] = HasNan(logits[row]) ? 1 : 0; });
  size_t first_row = 0;
  size_t first_sequence = 0;
  for (const auto& [job, tokens] : chunks) {
    const size_t branches = job->num_branches();
    const size_t rows = job->kv.LogitRows(tokens) * branches + job->draft.size();
    KVKEEP_CHECK(first_row + rows <= logits.size());
    last_step_tokens_ += static_cast<int32_t>(tokens * branches + job->draft.size());
    Complete({job, tokens}, logits.subspan(first_row, rows),
             CheckStepOutputs(executor_, first_sequence, branches,
                              std::span(nan_rows).subspan(first_row, rows)));
    first_row += rows;
    first_sequence += branches;
  }
}

// A fault comes before the commit, so that none of the chunk's tokens is cached.
void Engine::Loop::Complete(const Chunk& chunk, Logits logits, const Status& sound) {
  Job& job = *chunk.job;
  if (!sound && !job.draft.empty()) {  // Only a step without the draft can tell whose it is.
    job.skips_draft = true;
    return;
  }
  stats_.computed_tokens += int64_t{chunk.tokens} * job.num_branches();
  if (!sound) return End(job, FinishReason::kFailed, sound.error().message);
  const bool chooses = job.kv.WantsLogitsAfter(chunk.tokens);
  const size_t rows = job.num_branches() + job.draft.size();
  stats_.recomputed_tokens += scheduler_.Commit(chunk, now_);
  if (const auto scores = scoring_.find(job.id()); scores != scoring_.end()) {
    scores->second.Add(logits, now_);
    if (chooses) scoring_.extract(scores).mapped().Finish();
  }
  if (chooses) Decode(job, logits.last(rows));
}

void Engine::Loop::Decode(Job& job, Logits logits) {
  Client& client = clients_.at(job.id());
  if (job.kv.generated_tokens() == 0) {
    client.ForEachListener([&](RequestListener& each) { each.Prefilled(job.kv.CachedTokens()); });
    stats_.prefix_cache_queries += job.kv.prompt_tokens();
    stats_.prefix_cache_hits += job.kv.CachedTokens();
    manager_.RecordPrefill(job.kv);
  }
  if (client.beam_decoder) return DecodeBeams(job, logits);

  // Forks are made only now, so that the prompt is computed and stored once.
  std::vector<Job*> jobs = {&job};
  const int32_t slots = job.shape.width;
  for (std::unique_ptr<Decoder>& decoder : std::exchange(client.forks, {})) {
    const RequestId id{static_cast<uint64_t>(job.id()) + jobs.size()};
    jobs.push_back(&scheduler_.Fork(job, id, /*has_slot=*/std::ssize(jobs) < slots));
    clients_[id] = {
        .request_id = job.id(), .decoder = std::move(decoder), .retention = client.retention};
  }
  for (Job* each : jobs) {
    each->is_choosing = true;
    choices_.Add(each->id(), *clients_.at(each->id()).decoder, logits, each->draft);
  }
  if (!job.draft.empty()) ++stats_.drafts.drafts;
  for (size_t i = 0; i < job.draft.size(); ++i) ++stats_.drafts.drafted_tokens[i];
}

// The cache now goes through what a step of that token alone would have done to it. A draft stops
// short of `max_tokens`, so the reply goes on.
void Engine::Loop::AcceptDraftToken(RequestId id, size_t position) {
  Job& job = *scheduler_.Find(id);
  manager_.Append(job.kv, job.draft[position]);
  scheduler_.Commit({&job, 1}, now_);
  ++stats_.generated_tokens;
  ++stats_.computed_tokens;
  ++stats_.drafts.accepted_tokens[position];
}

void Engine::Loop::AppendChoice(RequestId id, Decoder::Choice choice) {
  Job& job = *scheduler_.Find(id);
  job.is_choosing = false;
  if (!IsToken(choice.token)) {
    return End(job, FinishReason::kFailed, "the decoder chose a token outside the vocabulary");
  }
  manager_.Append(job.kv, choice.token);
  ++stats_.generated_tokens;
  if (choice.stop || job.kv.generated_tokens() == job.shape.max_tokens) {
    End(job, choice.stop ? FinishReason::kStop : FinishReason::kLength);
  }
}

void Engine::Loop::DecodeBeams(Job& job, Logits logits) {
  std::vector<Branch> next = clients_.at(job.id()).beam_decoder->Next(logits);
  if (next.empty()) return End(job, FinishReason::kStop);
  const bool valid = std::ranges::all_of(next, [&](const Branch& branch) {
    return IsToken(branch.token) && branch.parent >= 0 && branch.parent < std::ssize(logits);
  });
  if (!valid || std::ssize(next) > job.shape.width) {
    return End(job, FinishReason::kFailed, "the decoder chose branches that cannot be");
  }
  stats_.generated_tokens += std::ssize(next);
  manager_.ForkBranches(job.kv, std::move(next));
  if (job.kv.generated_tokens() == job.shape.max_tokens) End(job, FinishReason::kLength);
}

// The listeners hear of it at the next Report.
void Engine::Loop::End(Job& job, FinishReason reason, std::string error) {
  const Client& client = clients_.at(job.id());
  const int32_t retained_tokens = manager_.Retain(job.kv, client.retention);
  const bool is_whole = reason == FinishReason::kStop && client.decoder;
  const ReplyEnding ending = is_whole ? client.decoder->ending() : ReplyEnding::kUnknown;
  endings_.emplace_back(std::move(clients_.extract(job.id()).mapped()),
                        Outcome{.reason = reason,
                                .prompt_tokens = job.kv.prompt_tokens(),
                                .cached_tokens = job.kv.CachedTokens(),
                                .restored_tokens = job.kv.RestoredTokens(),
                                .completion_tokens = job.kv.generated_tokens(),
                                .preemptions = job.preemptions,
                                .error = std::move(error),
                                .dropped_tokens = job.kv.DroppedTokens(),
                                .retained_tokens = retained_tokens,
                                .block_ids = options_.report_block_ids ? BlockIdsOf(job.sequence())
                                                                       : std::vector<uint64_t>()});
  choices_.Remove(job.id());
  scoring_.erase(job.id());
  scheduler_.Remove(job, reason == FinishReason::kStop || reason == FinishReason::kLength, ending);
}

// Statistics go first, so that a client that has its answer also sees its blocks released.
void Engine::Loop::Report() {
  stats_.requests_running = static_cast<int32_t>(scheduler_.running().size());
  stats_.requests_waiting = scheduler_.num_waiting() + static_cast<int32_t>(looking_up_.size());
  stats_.background_waiting = scheduler_.NumBackgroundWaiting();
  for (const auto& [id, arrival] : looking_up_) {
    if (arrival.request.priority > 0) ++stats_.background_waiting;
  }
  stats_.background_paused = scheduler_.background_paused();
  stats_.swaps = manager_.swaps();
  stats_.preemptions = scheduler_.preemptions();
  manager_.FillStats(stats_);
  stats_.retained_bytes = manager_.pool().retained_bytes();
  stats_.unfilled_bytes = scheduler_.UnfilledBytes();
  stats_.missed_tokens = manager_.missed_tokens();
  mailbox_.Publish(stats_);
  manager_.PublishEvents();
  for (const auto& [client, outcome] : std::exchange(endings_, {})) {
    client.ForEachListener([&](RequestListener& listener) { listener.Finish(outcome); });
  }
}

}  // namespace kvkeep
