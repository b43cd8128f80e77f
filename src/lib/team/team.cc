#include "lib/team/team.h"

#include <semaphore.h>

#include <atomic>
#include <bit>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <stop_token>
#include <string>
#include <system_error>
#include <thread>
#include <vector>

#include "lib/base/check.h"
#include "lib/team/cpu_sharing.h"
#include "lib/team/job.h"

namespace kvkeep::kernels {
namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;
using std::chrono::steady_clock;

// A helper offers its CPU to others this often, between two tasks. That is less than the
// scheduler's time slice, so on a contended CPU it is seldom stopped in the middle of one.
constexpr microseconds kTurn{1000};
// A helper sleeps after this long without a job. Gaps within a step are far shorter.
constexpr microseconds kMaxIdle{200};
// A helper that has no CPU to itself looks for one again after this long.
constexpr milliseconds kCrowdedRest{50};
// The leader spins for this long on tasks that others hold, and then naps.
constexpr milliseconds kMaxSpin{2};
constexpr microseconds kNap{50};
// If its clock jumps by more, the leader was stopped too, as by a CPU quota.
constexpr microseconds kMaxTick{500};

constexpr int32_t kPollsPerTick = 16;  // The clock is read once for so many.
constexpr int32_t kNeighbours = 3;     // Whose shares a helper looks at without delay.
constexpr int32_t kWakesEach = 2;      // Woken helpers wake the rest.

}  // namespace

// A job lasts until its last task is finished. So a thread that has taken a task may read what the
// leader has set up, and before that it reads only atomics, which may be those of a later job.
class Team::Pool {
 public:
  using Call = void (*)(const void*, Worker&);

  explicit Pool(int32_t threads) : threads_(threads), members_(threads), placement_(threads) {
    sem_init(&bell_, /*pshared=*/0, 0);
    try {
      for (int32_t index = 1; index < threads; ++index) {
        helpers_.emplace_back([this, index](const std::stop_token& stop) { Serve(stop, index); });
      }
    } catch (const std::system_error& error) {
      Stop();
      throw std::system_error(error.code(), "cannot start " + std::to_string(threads) + " threads");
    }
  }

  ~Pool() { Stop(); }

  void Lead(int64_t tasks, Sharing sharing, const void* body, Call call) {
    KVKEEP_CHECK(tasks <= Job::kMaxTasks);
    const Job job = members_[0].walk.job.Next(tasks, sharing);
    placement_.Note(0);
    posted_.body = body;
    posted_.call = call;
    posted_.ahead.store(std::bit_cast<uintptr_t>(ahead_.data()), std::memory_order_relaxed);
    posted_.ahead_bytes.store(std::ssize(ahead_), std::memory_order_relaxed);
    posted_.job.store(job.word());  // Before `sleepers_` is read: see Sleep.
    WakeSome();
    Begin(0, job, threads_);  // The leader looks at every share, so no task is left over.
    Work(0);
    tasks_posted_ += tasks;
    AwaitTasks();
  }

  void ReadAhead(std::span<const std::byte> bytes) { ahead_ = bytes; }

  // After a task. The clock is read ever less often, since many tasks are short ones.
  bool Continue(Worker& worker) {
    Member& self = members_[worker.index_];
    ++self.unreported;
    if (worker.index_ != 0 && std::has_single_bit(self.unreported)) {
      self.cut_short = steady_clock::now() >= self.turn_start + kTurn;
    }
    return !self.cut_short && Take(worker);
  }

 private:
  struct Member {
    // A line that its thread has to itself until the end of a job.
    alignas(2 * kCacheLineBytes) std::atomic<uint64_t> taken = 0;  // A job's stamp, plus a count.
    std::atomic<uint64_t> finished = 0;  // Tasks of all jobs, of any share.

    // No other thread reads the rest.
    alignas(2 * kCacheLineBytes) Walk walk;
    uint64_t unreported = 0;
    bool cut_short = false;  // The walk stopped because the turn was over.
    steady_clock::time_point turn_start;
    ShareReader reader;
  };

  void Stop() {
    for (std::jthread& helper : helpers_) helper.request_stop();
    for (int32_t index = 1; index < threads_; ++index) sem_post(&bell_);
    helpers_.clear();
    sem_destroy(&bell_);
  }

  void Begin(int32_t index, Job job, int32_t reach) {
    Member& self = members_[index];
    self.walk = {.job = job, .reach = reach};
    EnterShare(self.walk, index);
  }

  void EnterShare(Walk& walk, int32_t index) const {
    const uint32_t threads = threads_;
    const uint32_t owner = (index + walk.step) % threads;
    const uint32_t each = walk.job.tasks() / threads;
    const uint32_t longer = walk.job.tasks() % threads;
    walk.owner = static_cast<int32_t>(owner);
    walk.size = each + (owner < longer ? 1 : 0);
    walk.first = walk.job.near() ? owner * each + std::min(owner, longer) : owner;
    walk.stride = walk.job.near() ? 1 : threads;
  }

  bool Take(Worker& worker) {
    Walk& walk = members_[worker.index_].walk;
    while (walk.step < walk.reach) {
      if (const std::optional<uint32_t> place = TakeFromShare(walk)) {
        worker.next_ = walk.first + *place * walk.stride;
        worker.left_ = 1;
        return true;
      }
      ++walk.step;
      EnterShare(walk, worker.index_);
    }
    return false;
  }

  // The first to take from a share stamps it, so the leader need not write to every thread's line.
  // A job that is over has left all of its shares full, or they have a later job's stamp.
  std::optional<uint32_t> TakeFromShare(const Walk& walk) {
    if (walk.size == 0) return std::nullopt;
    std::atomic<uint64_t>& taken = members_[walk.owner].taken;
    for (uint64_t seen = taken.load(std::memory_order_acquire);;) {
      const bool stamped = Job(seen).stamp() == walk.job.stamp();
      const uint32_t count = stamped ? static_cast<uint32_t>(seen) : 0;
      if (stamped ? count == walk.size : !IsPosted(walk.job)) return std::nullopt;
      if (taken.compare_exchange_weak(seen, walk.job.stamp() + count + 1)) return count;
    }
  }

  bool IsPosted(Job job) const { return posted_.job.load(std::memory_order_relaxed) == job.word(); }

  // Runs tasks until there is none within reach, or the turn is over. False if it ran none.
  bool Work(int32_t index) {
    Member& self = members_[index];
    Worker worker;
    worker.pool_ = this;
    worker.index_ = index;
    self.cut_short = false;
    const bool works = Take(worker);
    if (works) {
      posted_.call(posted_.body, worker);
      self.finished.store(self.finished.load(std::memory_order_relaxed) + self.unreported,
                          std::memory_order_release);
      self.unreported = 0;
    }
    self.reader.Aim(posted_.ahead.load(std::memory_order_relaxed),
                    posted_.ahead_bytes.load(std::memory_order_relaxed), index, threads_);
    return works;
  }

  bool AllFinished() const {
    uint64_t finished = 0;
    for (const Member& member : members_)
      finished += member.finished.load(std::memory_order_acquire);
    return finished == tasks_posted_;
  }

  // Whether `done()` came true within a tick.
  template <typename Done>
  bool Poll(int32_t index, const Done& done) {
    for (int32_t poll = 0; poll < kPollsPerTick; ++poll) {
      if (done()) return true;
      members_[index].reader.FetchOrPause();
    }
    return false;
  }

  // Yielding hands the CPU to any other thread for a whole time slice, so the leader does it only
  // for one of the team.
  void AwaitTasks() {
    const auto done = [this] { return AllFinished(); };
    if (Poll(0, done)) return;
    const steady_clock::time_point start = steady_clock::now();
    for (steady_clock::time_point last = start; !Poll(0, done);) {
      const steady_clock::time_point now = steady_clock::now();
      if (now - last < kMaxTick) {
        waited_.store(waited_.load(std::memory_order_relaxed) + (now - last),
                      std::memory_order_relaxed);
      }
      last = now;
      if (now - start > kMaxSpin) {
        std::this_thread::sleep_for(kNap);
      } else if (placement_.SharesCpu(0)) {
        std::this_thread::yield();
      }
    }
  }

  // A helper's life is a row of turns. It holds no task between them, so that is where it gives
  // way.
  void Serve(const std::stop_token& stop, int32_t index) {
    StallBudget budget(threads_);
    Member& self = members_[index];
    for (bool idle = true; !stop.stop_requested();) {
      if (idle) Sleep(index);
      if (!placement_.MoveApart(index)) {
        Rest(stop, index, kCrowdedRest);
        Begin(index, Job(posted_.job.load(std::memory_order_acquire)), 0);
        idle = true;  // Until there is another job.
        continue;
      }
      const nanoseconds waited = waited_.load(std::memory_order_relaxed);
      const nanoseconds cpu_time = ThreadCpuTime();
      self.turn_start = steady_clock::now();
      idle = !TakeTurn(index);
      const nanoseconds lasted = steady_clock::now() - self.turn_start;
      const nanoseconds ran = ThreadCpuTime() - cpu_time;
      const nanoseconds rest = budget.Charge(
          ran, std::min(lasted - ran, waited_.load(std::memory_order_relaxed) - waited));
      if (rest > nanoseconds(0)) {
        Rest(stop, index, rest);
      } else if (!idle && !placement_.IsOnLeadersCpu()) {
        std::this_thread::yield();
      }
    }
  }

  // False if it ends for lack of work.
  bool TakeTurn(int32_t index) {
    Member& self = members_[index];
    Walk& walk = self.walk;
    const auto has_news = [&] { return !IsPosted(walk.job); };
    for (steady_clock::time_point last_job = self.turn_start;;) {
      const bool news = self.cut_short ? has_news() : Poll(index, has_news);
      if (news) {
        if (placement_.IsOnLeadersCpu()) return true;
        Begin(index, Job(posted_.job.load(std::memory_order_acquire)),
              std::min(threads_, 1 + kNeighbours));
      } else {
        // Only in a long job is it worth moving the lines of far shares between cores.
        walk.reach = std::min(threads_, walk.reach + 1);
      }
      const bool worked = Work(index);
      const steady_clock::time_point now = steady_clock::now();
      if (now >= self.turn_start + kTurn) return true;
      if (news || worked) last_job = now;
      if (now >= last_job + kMaxIdle) return false;
    }
  }

  // The leader posts a job and then counts the sleepers, and a sleeper does the reverse. So one of
  // them sees the other.
  void Sleep(int32_t index) {
    placement_.NoteAsleep(index);
    sleepers_.fetch_add(1);
    if (posted_.job.load() != members_[index].walk.job.word()) WakeSome();
    while (sem_wait(&bell_) != 0) {
    }  // A signal interrupted it.
    // Only for a new job, or helpers would wake each other for ever.
    if (!IsPosted(members_[index].walk.job)) WakeSome();
  }

  void WakeSome() {
    int32_t sleepers = sleepers_.load();
    while (sleepers > 0 &&
           !sleepers_.compare_exchange_weak(sleepers, std::max(sleepers - kWakesEach, 0))) {
    }
    for (int32_t woken = 0; woken < std::min(sleepers, kWakesEach); ++woken) sem_post(&bell_);
  }

  void Rest(const std::stop_token& stop, int32_t index, nanoseconds duration) {
    placement_.NoteAsleep(index);
    std::unique_lock lock(rest_mutex_);
    resting_.wait_for(lock, stop, duration, [] { return false; });
  }

  // What helpers poll: one line, which only the leader writes.
  struct alignas(2 * kCacheLineBytes) Posted {
    std::atomic<uint64_t> job = 0;
    const void* body = nullptr;
    Call call = nullptr;
    std::atomic<uintptr_t> ahead = 0;
    std::atomic<int64_t> ahead_bytes = 0;
  };

  Posted posted_;

  // The leader's, but that helpers read `waited_` once a turn.
  uint64_t tasks_posted_ = 0;
  std::span<const std::byte> ahead_;
  std::atomic<nanoseconds> waited_{};  // For others' tasks, while it had its CPU.

  alignas(2 * kCacheLineBytes) const int32_t threads_;
  std::vector<Member> members_;
  Placement placement_;
  std::atomic<int32_t> sleepers_ = 0;  // For whom `bell_` has not been rung.
  sem_t bell_{};
  std::mutex rest_mutex_;
  std::condition_variable_any resting_;
  std::vector<std::jthread> helpers_;
};

Team::Team(int32_t threads)
    : threads_(threads), pool_(threads > 1 ? std::make_unique<Pool>(threads) : nullptr) {}

Team::~Team() = default;

void Team::ReadAhead(std::span<const std::byte> bytes) {
  if (pool_ != nullptr) pool_->ReadAhead(bytes);
}

void Team::Run(int64_t tasks, Sharing sharing, const void* body, Pool::Call call) {
  if (tasks > 1 && pool_ != nullptr) return pool_->Lead(tasks, sharing, body, call);
  Worker alone;
  alone.left_ = tasks;
  if (tasks > 0) call(body, alone);
}

bool Worker::Continue() { return pool_->Continue(*this); }

}  // namespace kvkeep::kernels
