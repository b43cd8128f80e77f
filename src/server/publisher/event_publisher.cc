#include "server/publisher/event_publisher.h"

#include <pthread.h>
#include <spdlog/spdlog.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <csignal>
#include <iterator>
#include <utility>

#include "server/publisher/event_encoding.h"
#include "server/publisher/event_sockets.h"

namespace kvkeep {
namespace {

constexpr std::chrono::milliseconds kLongestWait{1000};

Instant SteadyNow() { return std::chrono::steady_clock::now(); }

// For work that began at `start` and has just ended. However often peers ask for it, it takes a
// twentieth of a core at most.
Instant NextTurn(Instant start, std::chrono::milliseconds least_pause) {
  const Instant end = SteadyNow();
  return end + std::max<Instant::duration>(least_pause, 20 * (end - start));
}

}  // namespace

Result<std::unique_ptr<KvEventPublisher>> KvEventPublisher::Open(const KvEventsConfig& config,
                                                                 const KvEventLimits& limits) {
  Descriptor wake(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!wake) return FailToDo(ErrorCode::kIo, "make an eventfd for KV events");
  auto sockets = std::make_unique<EventSockets>(config, limits.buffer_bytes);
  if (Status opened = sockets->Open(); !opened) return Fail(opened.error());
  return std::unique_ptr<KvEventPublisher>(
      new KvEventPublisher(std::move(sockets), limits, std::move(wake)));
}

KvEventPublisher::KvEventPublisher(std::unique_ptr<EventSockets> sockets,
                                   const KvEventLimits& limits, Descriptor wake)
    : config_(sockets->config()),
      limits_(limits),
      wake_(std::move(wake)),
      tenants_(std::make_shared<const std::set<std::string>>()),
      sockets_(std::move(sockets)),
      thread_([this](const std::stop_token& stop) { Run(stop); }) {}

KvEventPublisher::~KvEventPublisher() {
  thread_.request_stop();
  eventfd_write(wake_.get(), 1);
}

KvEventStats KvEventPublisher::stats() const {
  const std::scoped_lock lock(mutex_);
  return shown_stats_;
}

void KvEventPublisher::set_tenants(std::set<std::string> tenants) {
  const std::scoped_lock lock(mutex_);
  tenants_ = std::make_shared<const std::set<std::string>>(std::move(tenants));
}

std::shared_ptr<const std::set<std::string>> KvEventPublisher::tenants() {
  const std::scoped_lock lock(mutex_);
  return tenants_;
}

void KvEventPublisher::Publish(KvEventBatch batch) {
  std::unique_lock lock(mutex_);
  if (config_.max_queue_size == 0 || std::ssize(queue_) < config_.max_queue_size) {
    queue_.emplace_back();
  }
  KvEventBatch& last = queue_.back();
  std::ranges::move(batch.events, std::back_inserter(last.events));
  last.erases = last.erases || batch.erases;
  last.resets = last.resets || batch.resets;
  lock.unlock();
  eventfd_write(wake_.get(), 1);
}

void KvEventPublisher::Run(const std::stop_token& stop) {
  // A signal would make any call of ZeroMQ's throw.
  sigset_t signals;
  sigfillset(&signals);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  while (!stop.stop_requested()) {
    const Instant now = SteadyNow();
    const bool may_replay = now >= next_replay_;
    Instant until = now + kLongestWait;
    if (wants_snapshot_) until = std::clamp(next_snapshot_, now, until);
    if (!may_replay) until = std::min(until, next_replay_);
    sockets_->Wait(wake_.get(), std::chrono::ceil<std::chrono::milliseconds>(until - now),
                   may_replay);
    SendQueued();
    if (sockets_->TakeSubscriptions()) wants_snapshot_ = true;
    if (may_replay) AnswerReplay();
    if (wants_snapshot_ && SteadyNow() >= next_snapshot_) SendSnapshot();
    DropPeersIfOverflowing();
    stats_.blocks = announced_.size();
    const std::scoped_lock lock(mutex_);
    shown_stats_ = stats_;
  }
}

void KvEventPublisher::SendQueued() {
  eventfd_t ignored = 0;
  eventfd_read(wake_.get(), &ignored);
  std::unique_lock lock(mutex_);
  const std::vector<KvEventBatch> batches = std::exchange(queue_, {});
  lock.unlock();
  for (const KvEventBatch& batch : batches) {
    for (const KvEvent& event : batch.events) announced_.Apply(event);
    Send(EncodeKvEvents(batch.events));
    if (batch.erases || batch.resets) sockets_->ForgetSentBefore(Instant::max());
    // vLLM's reset is an AllBlocksCleared. Ours must then say what the disk still has.
    if (batch.resets) wants_snapshot_ = true;
  }
  if (limits_.ttl.count() > 0) sockets_->ForgetSentBefore(SteadyNow() - limits_.ttl);
}

void KvEventPublisher::AnswerReplay() {
  const auto request = sockets_->TakeReplayRequest();
  if (!request) return;
  SendQueued();  // Or the replay might have what was erased before the request.
  const Instant start = SteadyNow();
  if (!sockets_->Replay(*request)) wants_snapshot_ = true;
  ++stats_.replays;
  next_replay_ = NextTurn(start, limits_.replay_interval);
}

void KvEventPublisher::SendSnapshot() {
  const Instant start = SteadyNow();
  // It clears twice. A router takes the first batch after a restart for a repeat, if its number is
  // that of the last one before.
  Send(EncodeKvEvents({}, /*clears=*/true));
  Send(EncodeKvEvents(announced_.Snapshot(), /*clears=*/true));
  ++stats_.snapshots;
  wants_snapshot_ = false;
  next_snapshot_ = NextTurn(start, limits_.snapshot_interval);
}

void KvEventPublisher::Send(std::vector<std::string> payloads) {
  int64_t bytes = 0;
  for (std::string& payload : payloads) {
    bytes += std::ssize(payload);
    sockets_->Send(std::move(payload), SteadyNow());
  }
  stats_.batches += std::ssize(payloads);
  largest_burst_bytes_ = std::max(largest_burst_bytes_, bytes);
}

// `hwm` counts messages of any size, and ZeroMQ cannot say which peer has stopped reading.
void KvEventPublisher::DropPeersIfOverflowing() {
  const int64_t limit = limits_.buffer_bytes + limits_.queued_bytes + 2 * largest_burst_bytes_;
  const bool overflows = sockets_->held_bytes() > limit;
  if (overflows) {
    ++stats_.overflows;
    spdlog::warn("A peer has stopped reading KV events, so all must connect again");
  } else if (sockets_->is_open()) {
    return;
  }
  const Status opened = sockets_->Open();
  if (!opened && overflows) spdlog::warn("{}; trying again", opened.error().message);
}

}  // namespace kvkeep
