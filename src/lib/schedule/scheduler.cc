#include "lib/schedule/scheduler.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "lib/base/check.h"

namespace kvkeep {
namespace {

// Bounds the memory of the queue, at about ten bytes a token.
constexpr int64_t kMaxWaitingTokens = int64_t{4} << 20;

}  // namespace

Scheduler::Scheduler(KvManager& manager, SchedulerOptions options)
    : manager_(manager),
      options_(std::move(options)),
      aging_(options_.admission.aging_time),
      demand_(manager, options_.step_tokens),
      watermark_(options_.admission.watermark) {
  KVKEEP_CHECK(options_.max_running > 0 && options_.max_running <= options_.step_tokens);
}

Job& Scheduler::Add(Job job) {
  KVKEEP_CHECK(job.shape.width <= options_.max_running);
  Job& added = Own(std::move(job));
  waiting_.AddNew(added);
  return added;
}

Job& Scheduler::Fork(Job& parent, RequestId id, bool has_slot) {
  if (!has_slot) surplus_forks_.push_back(id);
  parent.shape.width = 1;  // It hands the rest of its slots to its forks.
  Ticket ticket = parent.ticket;
  ticket.id = id;
  ticket.count = 1;
  Job& fork = Own({std::move(ticket), manager_.Fork(parent.kv, static_cast<uint64_t>(id)),
                   parent.shape, parent.progressed_at, parent.started_at});
  return *running_.emplace_back(&fork);
}

void Scheduler::Remove(Job& job, bool complete, ReplyEnding ending) {
  if (complete) demand_.Learn(job);
  std::erase(running_, &job);
  waiting_.Remove(job);
  aging_.Remove(job);
  manager_.Free(job.kv, ending);
  jobs_.erase(job.id());
}

Job* Scheduler::Find(RequestId id) {
  const auto entry = jobs_.find(id);
  return entry == jobs_.end() ? nullptr : &entry->second;
}

void Scheduler::Admit(Instant now) {
  aging_.Update(now);
  SortRunning();
  // Others may have computed part of a prompt since its job was admitted.
  for (const Job* job : running_) manager_.AdoptCachedPrefix(job->kv);
  RecountRunning();
  QueueSurplusForks();

  if (!StartAged(now)) return;
  while (running_width_ < options_.max_running || IsPreemptible(*running_.back())) {
    Job* job = waiting_.Choose(now, [this](const Job& offered) { return MakeRoom(offered); });
    if (job == nullptr) return;
    Start(*job, now);
  }
}

std::optional<Scheduler::Refusal> Scheduler::NextRefusal(Instant now) {
  const FairQueue& queue = waiting_.refusable();
  const Ticket* oldest = queue.Oldest();
  if (oldest != nullptr && now - oldest->arrived_at >= options_.admission.max_queue_time) {
    return Refusal{Find(oldest->id), FinishReason::kQueueTimeout};
  }
  const int32_t max_waiting = options_.admission.max_waiting_requests;
  if (queue.count() > max_waiting) {
    return Refusal{Find(queue.NextToShed(FairQueue::By::kCount)), FinishReason::kQueueFull};
  }
  if (const std::optional<RequestId> over = waiting_.OverBacklog(max_waiting)) {
    return Refusal{Find(*over), FinishReason::kQueueFull};
  }
  if (queue.size() > 1 && queue.weight() > kMaxWaitingTokens) {
    return Refusal{Find(queue.NextToShed(FairQueue::By::kWeight)), FinishReason::kQueueFull};
  }
  return std::nullopt;
}

StepPlan Scheduler::Plan() {
  std::vector<Job*> ready = running_;
  std::erase_if(ready, [](const Job* job) { return job->kv.is_loading(); });
  const StepShape shape{options_.step_tokens, manager_.layout().block_tokens(), aging_.aged(),
                        options_.prompt_rows};
  StepPlan plan;
  // In order of precedence, so a victim of preemption is never in the plan already.
  for (const Chunk& chunk : ShareStep(ready, shape)) {
    if (waiting_.contains(chunk.job->id())) break;
    bool reserved = manager_.Reserve(chunk.job->kv, chunk.tokens);
    while (!reserved && running_.back() != chunk.job) {
      PreemptLast();
      reserved = manager_.Reserve(chunk.job->kv, chunk.tokens);
    }
    // With nobody left to preempt, a job keeps its blocks and sits this step out.
    if (reserved) {
      plan.chunks.push_back(chunk);
    } else if (running_.size() == 1) {
      KVKEEP_CHECK(chunk.job->num_branches() > 1);
      plan.stuck = chunk.job;
    }
  }
  KVKEEP_CHECK(!plan.chunks.empty() || plan.stuck || running_.empty() ||
               running_.front()->kv.is_loading() || running_.front()->is_choosing);
  if (options_.draft_tokens > 0) AddDrafts(plan);
  return plan;
}

void Scheduler::EndStep(const StepPlan& plan, Seconds time) {
  draft_planner_.ObserveStep(plan.decode_rows, plan.draft_rows, time);
  for (Job* job : running_) {
    if (!std::exchange(job->draft, {}).empty()) manager_.Unreserve(job->kv);
    // A decoder that cannot make one choice in a step's time would not get to its draft.
    if (job->is_choosing) job->skips_draft = true;
  }
}

int32_t Scheduler::Commit(const Chunk& chunk, Instant now) {
  const int32_t tokens = chunk.tokens * chunk.job->num_branches();
  const int32_t recomputed = manager_.Commit(chunk.job->kv, chunk.tokens);
  if (recomputed < tokens) chunk.job->progressed_at = now;
  return recomputed;
}

int32_t Scheduler::NumBackgroundWaiting() const {
  const auto running =
      std::ranges::count_if(running_, [](const Job* job) { return job->ticket.is_background(); });
  return aging_.num_background() - static_cast<int32_t>(running);
}

int64_t Scheduler::UnfilledBytes() const {
  const Layout& layout = manager_.layout();
  double tokens = 0;
  for (const Job* job : running_) {
    for (const Sequence& branch : job->kv.branches()) {
      const int32_t unfilled = branch.num_blocks() * layout.block_tokens() - branch.num_tokens() -
                               std::ssize(job->draft);
      if (unfilled <= 0) continue;
      // Forks that share a last block count it once between them.
      tokens += 1.0 * unfilled / manager_.pool().holders(branch.block_tables()[0].back().id());
    }
  }
  return static_cast<int64_t>(tokens * layout.RowBytes()) / layout.block_tokens();
}

Job& Scheduler::Own(Job job) {
  const RequestId id = job.id();
  const auto [entry, inserted] = jobs_.emplace(id, std::move(job));
  KVKEEP_CHECK(inserted);
  aging_.Add(entry->second);
  return entry->second;
}

void Scheduler::SortRunning() {
  std::ranges::sort(running_, {}, [this](const Job* job) {
    return std::tuple(job != aging_.aged(), job->ticket.priority, job->id());
  });
}

// Whether the job waits at the watermark, and gives way when another wants to start.
bool Scheduler::IsPreemptible(const Job& job) const {
  return job.ticket.is_background() && &job != aging_.aged();
}

void Scheduler::RecountRunning() {
  running_demand_ = {};
  running_width_ = 0;
  for (const Job* job : running_) {
    const Demand demand = demand_.ToFinish(*job);
    running_demand_.known_bytes += demand.known_bytes;
    running_demand_.expected_bytes += demand.expected_bytes;
    running_width_ += job->shape.width;
  }
  // Prompts that are admitted and not yet computed count as held, or a burst would overshoot.
  const BlockPool& pool = manager_.pool();
  watermark_.Observe(static_cast<double>(pool.held_bytes() + running_demand_.known_bytes) /
                     static_cast<double>(pool.capacity_bytes()));
}

// Whether it would fit if the running jobs that `gone` accepts were not there. Blocks are still
// allocated on demand: fitting only makes it likely that they will be there.
bool Scheduler::FitsWithout(const Job& job, const std::function<bool(const Job&)>& gone) const {
  int32_t width = running_width_;
  int64_t spare_bytes = manager_.pool().available_bytes() - running_demand_.expected_bytes;
  for (const Job* other : running_) {
    if (!gone(*other)) continue;
    width -= other->shape.width;
    spare_bytes += demand_.Share(*other);
  }
  const int32_t slots = job.shape.needs_width ? job.shape.width : 1;
  // A job always fits an empty pool, since the served context was chosen so.
  return width == 0 || (width + slots <= options_.max_running &&
                        demand_.ToStart(job).expected_bytes <= spare_bytes);
}

// Returns whether others may start too.
bool Scheduler::StartAged(Instant now) {
  Job* aged = aging_.aged();
  if (aged == nullptr || !waiting_.contains(aged->id())) return true;
  if (MakeRoom(*aged)) {
    Start(*aged, now);
    return true;
  }
  const auto may_go = [this](const Job& job) {
    return IsPreemptible(job) || aging_.StartedSince(job);
  };
  return !FitsWithout(*aged, may_go) || !aging_.HoldsOthersBack(now);
}

// Preempts background work if, and only if, that lets the job start.
bool Scheduler::MakeRoom(const Job& job) {
  if (IsPreemptible(job)) return watermark_.is_open() && Fits(job);
  if (Fits(job)) return true;
  const auto preemptible = [this](const Job& other) { return IsPreemptible(other); };
  if (!preemptible(*running_.back()) || !FitsWithout(job, preemptible)) return false;
  while (!Fits(job) && preemptible(*running_.back())) PreemptLast();
  return Fits(job);
}

void Scheduler::Start(Job& job, Instant now) {
  job.started_at = now;
  job.shape.width = std::min(job.shape.width, options_.max_running - running_width_);
  manager_.AdoptCachedPrefix(job.kv);
  waiting_.Admit(job, job.sequence().num_remaining_tokens() +
                          int64_t{job.shape.width} * demand_.ExpectedGrowth(job));
  running_.push_back(&job);
  SortRunning();
  RecountRunning();
  if (job.preemptions == 0) options_.on_admit(job);
}

// They never displace a running job. Background work gives way to them as to any other arrival.
void Scheduler::QueueSurplusForks() {
  for (; !surplus_forks_.empty(); surplus_forks_.pop_back()) {
    Job* fork = Find(surplus_forks_.back());
    if (fork == nullptr || running_width_ <= options_.max_running) continue;
    Preempt(*fork);
    waiting_.AddFork(*fork);
  }
}

// Last in a plan, so that drafts get only the rows and the blocks that nobody else has a use for.
// Beside a prompt, a row costs as much as it could ever save.
void Scheduler::AddDrafts(StepPlan& plan) {
  const bool only_decodes =
      std::ranges::all_of(plan.chunks, [](const Chunk& chunk) { return chunk.tokens == 1; });
  const bool only_background = std::ranges::all_of(
      plan.chunks, [](const Chunk& chunk) { return chunk.job->ticket.is_background(); });
  std::vector<Job*> jobs;
  std::vector<DraftPlanner::Offer> offers;
  for (const auto& [job, tokens] : plan.chunks) {
    if (only_decodes) plan.decode_rows += job->num_branches();
    const int32_t generated = job->kv.generated_tokens();
    if (job->shape.needs_width || generated == 0 || job->sequence().num_remaining_tokens() > 1) {
      continue;
    }
    job->drafter.Read(job->sequence().tokens(), job->kv.prompt_tokens() + job->shape.max_tokens);
    if (std::exchange(job->skips_draft, false)) continue;
    if (!only_decodes || job->ticket.is_background() != only_background) continue;
    jobs.push_back(job);
    offers.push_back(
        {&job->drafter, std::min(options_.draft_tokens, job->shape.max_tokens - generated - 1)});
  }
  draft_planner_.Share(offers, plan.decode_rows,
                       std::min(options_.step_tokens - plan.decode_rows, options_.prompt_rows));
  for (size_t i = 0; i < jobs.size(); ++i) {
    if (offers[i].tokens == 0) continue;
    const int32_t tokens = manager_.ReserveDraft(jobs[i]->kv, offers[i].tokens);
    jobs[i]->draft = jobs[i]->drafter.Draft(jobs[i]->sequence().tokens(), tokens);
    plan.draft_rows += tokens;
  }
}

void Scheduler::Preempt(Job& job) {
  std::erase(running_, &job);
  manager_.SwapOut(job.kv);
  ++job.preemptions;
  ++preemptions_;
  RecountRunning();
}

void Scheduler::PreemptLast() {
  Job& job = *running_.back();
  Preempt(job);
  waiting_.AddPreempted(job);
}

}  // namespace kvkeep
