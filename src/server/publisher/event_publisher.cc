#include "server/publisher/event_publisher.h"

#include <pthread.h>
#include <spdlog/spdlog.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <csignal>
#include <utility>

#include "server/publisher/event_encoding.h"
#include "server/publisher/event_sockets.h"

namespace kvkeep {
namespace {

// However often peers come, snapshots take a twentieth of a core at most.
constexpr int kPauseForEachSnapshotSecond = 20;
constexpr std::chrono::milliseconds kLongestWait{1000};

Instant SteadyNow() { return std::chrono::steady_clock::now(); }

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
  has_room_.wait(lock, [&] {
    return config_.max_queue_size == 0 || std::ssize(queue_) < config_.max_queue_size;
  });
  queue_.push_back(std::move(batch));
  lock.unlock();
  eventfd_write(wake_.get(), 1);
}

void KvEventPublisher::Run(const std::stop_token& stop) {
  // A signal would make any call of ZeroMQ's throw.
  sigset_t signals;
  sigfillset(&signals);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  while (!stop.stop_requested()) {
    const auto until_snapshot = std::chrono::ceil<std::chrono::milliseconds>(
        std::clamp<Instant::duration>(next_snapshot_ - SteadyNow(), {}, kLongestWait));
    sockets_->Wait(wake_.get(), wants_snapshot_ ? until_snapshot : kLongestWait);
    SendQueued();
    const EventSockets::Asked asked = sockets_->AnswerPeers([this] { SendQueued(); });
    stats_.replays += asked.replays;
    wants_snapshot_ = wants_snapshot_ || asked.snapshot;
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
  has_room_.notify_all();
  for (const KvEventBatch& batch : batches) {
    for (const KvEvent& event : batch.events) announced_.Apply(event);
    Send(EncodeKvEvents(batch.events));
    if (batch.erases || batch.resets) sockets_->ForgetSentBefore(Instant::max());
    // vLLM's reset is an AllBlocksCleared. Ours must then say what the disk still has.
    if (batch.resets) wants_snapshot_ = true;
  }
  if (limits_.ttl.count() > 0) sockets_->ForgetSentBefore(SteadyNow() - limits_.ttl);
}

void KvEventPublisher::SendSnapshot() {
  const Instant start = SteadyNow();
  // It clears twice. A router takes the first batch after a restart for a repeat, if its number is
  // that of the last one before.
  Send(EncodeKvEvents({}, /*clears=*/true));
  Send(EncodeKvEvents(announced_.Snapshot(), /*clears=*/true));
  ++stats_.snapshots;
  wants_snapshot_ = false;
  const Instant end = SteadyNow();
  next_snapshot_ = end + std::max<Instant::duration>(limits_.snapshot_interval,
                                                     kPauseForEachSnapshotSecond * (end - start));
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
    spdlog::warn("A subscriber has stopped reading KV events, so all must connect again");
  } else if (sockets_->is_open()) {
    return;
  }
  const Status opened = sockets_->Open();
  if (!opened && overflows) spdlog::warn("{}; trying again", opened.error().message);
}

}  // namespace kvkeep
