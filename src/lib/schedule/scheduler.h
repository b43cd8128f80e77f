// Decides which jobs hold memory and what each step computes. It owns its jobs, and borrows the
// KV manager. Not thread-safe.
//
// Running jobs have an order of precedence: the aged one, then by priority, then by age. The last
// is preempted first. The first is therefore in every step, and finishes provided that its longest
// sequence fits the cache alone.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "kvkeep/admission.h"
#include "lib/manager/kv_manager.h"
#include "lib/schedule/chunking.h"
#include "lib/schedule/demand.h"
#include "lib/schedule/draft_planner.h"
#include "lib/schedule/fair_queue.h"
#include "lib/schedule/job.h"
#include "lib/schedule/wait_queue.h"

namespace kvkeep {

struct SchedulerOptions {
  int32_t max_running = 1;  // Sequences; no more than step_tokens.
  int32_t step_tokens = 1;
  int32_t prompt_rows = 1;   // As in StepShape.
  int32_t draft_tokens = 0;  // The most for one job. 0 with recurrent state.
  AdmissionOptions admission;
  // Called when a job starts for the first time.
  std::function<void(Job&)> on_admit;
};

struct StepPlan {
  // Their blocks are reserved. Empty only if no job is running, or the first is loading, choosing
  // or stuck.
  std::vector<Chunk> chunks;
  // A beam search that fills the cache by itself and so cannot go on. Remove it.
  Job* stuck = nullptr;
  int32_t decode_rows = 0;  // Without drafts. 0 if the step also computes a prompt.
  int32_t draft_rows = 0;   // Of all the jobs' drafts, whose blocks are reserved too.
};

class Scheduler {
 public:
  struct Refusal {
    Job* job;
    FinishReason reason;
  };

  Scheduler(KvManager& manager, SchedulerOptions options);

  // The job keeps its address until Remove. Its width is within max_running.
  Job& Add(Job job);

  // Adds a running job that shares all that `parent` has computed. Unless it `has_slot`, one that
  // the parent was given, it joins the queue at the next Admit if the slots are too few.
  Job& Fork(Job& parent, RequestId id, bool has_slot);

  // Destroys the job, and frees its group. A reply that is `complete` teaches how long replies are.
  void Remove(Job& job, bool complete, ReplyEnding ending = ReplyEnding::kUnknown);

  // Null if there is no such job.
  Job* Find(RequestId id);

  // Brings running jobs up to date with the cache, and starts the waiting jobs that fit.
  void Admit(Instant now);

  // A job that was never admitted, and is beyond the queue's bounds. Remove it and ask again.
  std::optional<Refusal> NextRefusal(Instant now);

  // In order of precedence.
  const std::vector<Job*>& running() const { return running_; }

  // Preempts as needed, but never for a draft. If there are chunks, commit or remove each of their
  // jobs, and then call EndStep. In a step with drafts, a job may also be left as it is.
  StepPlan Plan();

  // The executor took `time`. Lets go of the blocks that only rejected drafts have used.
  void EndStep(const StepPlan& plan, Seconds time);

  // As KvManager::Commit.
  int32_t Commit(const Chunk& chunk, Instant now);

  int32_t num_waiting() const { return waiting_.size(); }
  int32_t NumBackgroundWaiting() const;
  bool background_paused() const { return !watermark_.is_open(); }
  int64_t preemptions() const { return preemptions_; }

  // The bytes of held blocks for which there is no token yet.
  int64_t UnfilledBytes() const;

 private:
  Job& Own(Job job);
  void SortRunning();
  bool IsPreemptible(const Job& job) const;
  void RecountRunning();
  bool FitsWithout(const Job& job, const std::function<bool(const Job&)>& gone) const;
  bool Fits(const Job& job) const {
    return FitsWithout(job, [](const Job&) { return false; });
  }
  bool StartAged(Instant now);
  bool MakeRoom(const Job& job);
  void Start(Job& job, Instant now);
  void QueueSurplusForks();
  void AddDrafts(StepPlan& plan);
  void Preempt(Job& job);
  void PreemptLast();

  KvManager& manager_;
  const SchedulerOptions options_;
  std::map<RequestId, Job> jobs_;
  std::vector<Job*> running_;
  std::vector<RequestId> surplus_forks_;  // Since the last Admit.
  WaitQueue waiting_;
  Aging aging_;
  DemandModel demand_;
  Watermark watermark_;
  DraftPlanner draft_planner_;
  // Of all running jobs together, as RecountRunning last found them.
  Demand running_demand_;
  int32_t running_width_ = 0;
  int64_t preemptions_ = 0;
};

}  // namespace kvkeep
