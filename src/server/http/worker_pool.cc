#include "server/http/worker_pool.h"

#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <list>
#include <map>
#include <mutex>
#include <system_error>
#include <utility>

namespace kvkeep {
namespace {

// The sizes of body at which a request moves to the next lane.
constexpr std::array<size_t, 4> kLaneBytes = {4 << 10, 32 << 10, 256 << 10, 2 << 20};
constexpr size_t kReplyLane = kLaneBytes.size() + 1;
constexpr int kJobsPerLane = 2;
// Half of them are kept for tenants that have no job running.
constexpr int kMaxRunningJobs = 64;
constexpr int kMaxIdleWorkers = 4;

constexpr std::chrono::milliseconds kWatchInterval{4};
// A sixteenth of a core that the model wants too. Each time slice delays a step by as much, but at
// the lowest priority a large prompt would take seventy times as long to build.
constexpr int kLoweredNice = 12;

}  // namespace

class WorkerPool::State : public std::enable_shared_from_this<State> {
 public:
  explicit State(bool lowers_slow_jobs) : lowers_slow_jobs_(lowers_slow_jobs) {}

  uint64_t Post(const Lane& lane, std::function<void()> job) {
    std::unique_lock lock(mutex_);
    const uint64_t id = ++num_posted_;
    tenants_[lane.tenant].queues.at(lane.index).waiting.emplace(id, std::move(job));
    lock.unlock();
    has_job_.notify_one();
    return id;
  }

  void Cancel(const Lane& lane, uint64_t id) {
    std::unique_lock lock(mutex_);
    const auto job = tenants_[lane.tenant].queues.at(lane.index).waiting.extract(id);
    lock.unlock();  // Before the job is destroyed.
  }

  void Stop() {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
    has_job_.notify_all();
    needs_supervisor_.notify_one();
  }

  // Waiting jobs borrow from the pool's owner, which a worker that is ending may outlive.
  void DropJobs() {
    std::unique_lock lock(mutex_);
    const auto tenants = std::exchange(tenants_, {});
    lock.unlock();
  }

  // Keeps a worker ready, which takes its priority from this thread, and lowers slow jobs.
  void Supervise() {
    std::unique_lock lock(mutex_);
    while (!stopping_ || !running_.empty()) {
      const bool watching = LowerSlowJobs();
      if (idle_workers_ == 0 && !stopping_ && StartWorker(lock)) continue;
      if (watching || idle_workers_ == 0) {
        needs_supervisor_.wait_for(lock, kWatchInterval);
      } else {
        needs_supervisor_.wait(lock);
      }
    }
  }

 private:
  struct Queue {
    std::map<uint64_t, std::function<void()>> waiting;
    int running = 0;
  };

  struct TenantJobs {
    std::array<Queue, kReplyLane + 1> queues;
    int running = 0;
    CpuBudget budget;  // For its time at the usual priority.
  };

  struct Job {
    TenantJobs* owner = nullptr;
    Queue* queue = nullptr;
    pid_t thread = 0;
    clockid_t clock = 0;
    std::chrono::nanoseconds charged_until{0};  // On that clock.
    bool lowered = false;
  };

  bool StartWorker(std::unique_lock<std::mutex>& lock) {
    ++idle_workers_;
    lock.unlock();
    bool started = true;
    try {
      std::thread([self = shared_from_this()] { self->Work(); }).detach();
    } catch (const std::system_error&) {
      started = false;  // At the system's limit on threads, jobs wait for those that there are.
    }
    lock.lock();
    if (!started) --idle_workers_;
    return started;
  }

  // Of the tenant that has fewest running, the oldest job that may start. No queue if there is
  // none.
  Job Next() {
    Job next;
    std::pair<int, uint64_t> best;
    for (auto& [name, owner] : tenants_) {
      if (std::ssize(running_) >= kMaxRunningJobs / (owner.running > 0 ? 2 : 1)) continue;
      for (Queue& queue : owner.queues) {
        if (queue.waiting.empty() || queue.running == kJobsPerLane) continue;
        const std::pair rank(owner.running, queue.waiting.begin()->first);
        if (next.queue != nullptr && best < rank) continue;
        next = {&owner, &queue};
        best = rank;
      }
    }
    return next;
  }

  void Work() {
    std::unique_lock lock(mutex_);
    while (!stopping_) {
      const Job next = Next();
      if (next.queue == nullptr) {
        if (idle_workers_ > kMaxIdleWorkers) break;
        has_job_.wait(lock);
        continue;
      }
      --idle_workers_;
      if (const bool lowered = Run(next, lock); lowered || stopping_) {
        // A lowered thread may lose the core to one that it wakes, and must not hold the lock then.
        lock.unlock();
        has_job_.notify_one();
        needs_supervisor_.notify_one();
        return;
      }
      ++idle_workers_;
    }
    --idle_workers_;
  }

  // Releases the lock meanwhile. Returns whether this thread was lowered.
  bool Run(const Job& next, std::unique_lock<std::mutex>& lock) {
    const auto job = running_.insert(running_.end(), next);
    job->thread = gettid();
    pthread_getcpuclockid(pthread_self(), &job->clock);
    job->charged_until = CpuTime();
    TenantJobs& owner = *job->owner;
    ++owner.running;
    ++job->queue->running;
    auto taken = job->queue->waiting.extract(job->queue->waiting.begin());
    const bool spent =
        lowers_slow_jobs_ && owner.budget.ready_at() > std::chrono::steady_clock::now();
    job->lowered = spent;
    const bool has_more = Next().queue != nullptr;
    lock.unlock();

    if (has_more) has_job_.notify_one();
    needs_supervisor_.notify_one();
    if (spent) setpriority(PRIO_PROCESS, gettid(), kLoweredNice);
    taken.mapped()();
    taken = {};

    lock.lock();
    const bool lowered = job->lowered;
    if (!lowered) Charge(*job);
    --owner.running;
    --job->queue->running;
    running_.erase(job);
    return lowered;
  }

  static void Charge(Job& job) {
    const std::chrono::nanoseconds before = std::exchange(job.charged_until, CpuTime(job.clock));
    job.owner->budget.Charge(job.charged_until - before, std::chrono::steady_clock::now());
  }

  // Returns whether any is left to watch.
  bool LowerSlowJobs() {
    bool watching = false;
    for (Job& job : running_) {
      if (job.lowered || !lowers_slow_jobs_) continue;
      Charge(job);
      if (job.owner->budget.ready_at() <= std::chrono::steady_clock::now()) {
        watching = true;
        continue;
      }
      job.lowered = true;
      setpriority(PRIO_PROCESS, job.thread, kLoweredNice);
    }
    return watching;
  }

  const bool lowers_slow_jobs_;
  std::mutex mutex_;  // For all below.
  std::condition_variable has_job_;
  std::condition_variable needs_supervisor_;
  std::map<std::string, TenantJobs> tenants_;
  std::list<Job> running_;
  int idle_workers_ = 0;  // Those that are starting too.
  uint64_t num_posted_ = 0;
  bool stopping_ = false;
};

WorkerPool::Lane WorkerPool::Lane::ForRequest(std::string tenant, size_t body_bytes) {
  const auto larger = std::ranges::upper_bound(kLaneBytes, body_bytes);
  return {std::move(tenant), static_cast<size_t>(larger - kLaneBytes.begin())};
}

WorkerPool::Lane WorkerPool::Lane::ForReply(std::string tenant) {
  return {std::move(tenant), kReplyLane};
}

WorkerPool::WorkerPool(bool lowers_slow_jobs)
    : state_(std::make_shared<State>(lowers_slow_jobs)),
      supervisor_([this] { state_->Supervise(); }) {}

WorkerPool::~WorkerPool() {
  Stop();
  state_->DropJobs();
}

uint64_t WorkerPool::Post(const Lane& lane, std::function<void()> job) {
  return state_->Post(lane, std::move(job));
}

void WorkerPool::Cancel(const Lane& lane, uint64_t id) { state_->Cancel(lane, id); }

void WorkerPool::Stop() {
  state_->Stop();
  if (supervisor_.joinable()) supervisor_.join();
}

}  // namespace kvkeep
