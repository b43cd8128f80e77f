#include "tools/gate/gate_queue.h"

#include <algorithm>

namespace kvkeep {
namespace {

// What a short request's body would add, if a further sequence were sent as one.
constexpr int64_t kSequenceCostBytes = 256;
// Of a tenant's requests, how many of the oldest are tried when the first does not fit.
constexpr size_t kPassingDepth = 16;

}  // namespace

void BackgroundThrottle::Observe(const std::optional<UpstreamLoad>& reading, int32_t num_running) {
  readable_ = reading.has_value();
  idle_ = num_running == 0;
  if (reading) {
    watermark_.Observe(reading->usage);
    const double usage_of_one = reading->usage / std::max(num_running, 1);
    room_ = usage_of_one > 0 ? (watermark_.level() - reading->usage) / usage_of_one : INT32_MAX;
    allowed_ = Allowance(*reading, num_running);
    last_usage_ = reading->usage;
  }
  started_ = 0;
}

int32_t BackgroundThrottle::Allowance(const UpstreamLoad& reading, int32_t num_running) const {
  if (!watermark_.is_open() || reading.waiting > 0) return 0;
  // A reading that stands still while requests run may not have caught up with them.
  if (num_running > 0 && reading.usage == last_usage_) return 1;
  // Half of the room, because requests grow.
  const double allowed = std::min<double>(std::min(2 * started_, kMaxStartsPerReading), room_ / 2);
  return std::max(1, static_cast<int32_t>(allowed));
}

// The gate cannot preempt, so a quarter of the slots is kept for interactive work.
GateQueue::GateQueue(const AdmissionOptions& options, int32_t max_running)
    : options_(options),
      max_running_(max_running),
      max_background_(max_running * 3 / 4),
      throttle_(options.watermark) {}

// Where there is only one slot, age is the only way in for background work.
int32_t GateQueue::MaxSequences(int32_t priority) const {
  return options_.enable_priorities && priority > 0 ? std::max(max_background_, 1) : max_running_;
}

void GateQueue::Add(Ticket ticket, int64_t body_bytes) {
  if (!options_.enable_priorities) ticket.priority = 0;
  ticket.weight = body_bytes;
  queue_.Add(ticket);
  entries_[ticket.id] = {
      .is_background = ticket.is_background(), .body_bytes = body_bytes, .sequences = ticket.count};
  waiting_.of(ticket.is_background()) += ticket.count;
}

void GateQueue::Remove(RequestId id) {
  const auto node = entries_.extract(id);
  if (!node) return;
  const Entry& entry = node.mapped();
  (entry.is_running ? running_ : waiting_).of(entry.is_background) -= entry.sequences;
  queue_.Remove(id);
  if (aged_ == id) aged_.reset();
}

// Starts come before the limits on the queue, so that what can run at once is never refused.
GateQueue::Decisions GateQueue::Decide(Instant now) {
  Decisions decisions;
  while (queue_.size() > 0 && now >= queue_.Oldest()->arrived_at + options_.max_queue_time) {
    Remove(decisions.timed_out.emplace_back(queue_.Oldest()->id));
  }
  while (running_.total() < max_running_) {
    const Ticket* aged = Aged(now);
    const Ticket* next = aged != nullptr ? aged : NextToStart(now);
    if (next == nullptr) break;
    if (aged != nullptr) aged_ = aged->id;
    Start(decisions.started.emplace_back(next->id));
  }
  while (waiting_.total() > options_.max_waiting_requests) {
    Remove(decisions.overflowed.emplace_back(queue_.NextToShed(FairQueue::By::kCount)));
  }
  while (queue_.weight() > kMaxWaitingBytes) {
    Remove(decisions.overflowed.emplace_back(queue_.NextToShed(FairQueue::By::kWeight)));
  }
  return decisions;
}

Instant GateQueue::NextDeadline(Instant now) const {
  const Ticket* oldest = queue_.Oldest();
  if (oldest == nullptr) return Instant::max();
  const Instant times_out_at = oldest->arrived_at + options_.max_queue_time;
  const Instant ages_at = oldest->arrived_at + options_.aging_time;
  return ages_at > now ? std::min(ages_at, times_out_at) : times_out_at;
}

// The oldest request, if its age lets it pass the watermark and the others. Only one at a time
// may, or a backlog would flood the upstream as it aged.
const Ticket* GateQueue::Aged(Instant now) const {
  const Ticket* oldest = queue_.Oldest();
  if (aged_ || oldest == nullptr || now < oldest->arrived_at + options_.aging_time) return nullptr;
  if (oldest->is_background() && !throttle_.is_readable()) return nullptr;
  return HasSlots(*oldest, MaxSequences(oldest->priority)) ? oldest : nullptr;
}

// A request that needs more slots than are free is passed by others of its priority, so that no
// slot stands idle for it, until it has aged. Even then other tenants pass one that would keep
// more than a quarter of the slots idle.
const Ticket* GateQueue::NextToStart(Instant now) const {
  const bool background_may_start =
      waiting_.background > 0 && running_.background < max_background_ && throttle_.allows_start(1);
  if (waiting_.interactive == 0 && !background_may_start) return nullptr;
  for (const std::vector<const Ticket*>& tickets : queue_.HeadsByTenant(kPassingDepth)) {
    for (const Ticket* ticket : tickets) {
      const bool has_room = !ticket->is_background() || throttle_.allows_start(ticket->count);
      if (has_room && HasSlots(*ticket, max_background_)) return ticket;
      if (now < ticket->arrived_at + options_.aging_time) continue;
      if (ticket->count <= std::max(max_running_ / 4, 2)) return nullptr;
      break;
    }
  }
  return nullptr;
}

bool GateQueue::HasSlots(const Ticket& ticket, int32_t max_background) const {
  return running_.total() + ticket.count <= max_running_ &&
         (!ticket.is_background() || running_.background + ticket.count <= max_background);
}

void GateQueue::Start(RequestId id) {
  Entry& entry = entries_.at(id);
  queue_.Admit(id, entry.body_bytes + (entry.sequences - 1) * kSequenceCostBytes);
  entry.is_running = true;
  waiting_.of(entry.is_background) -= entry.sequences;
  running_.of(entry.is_background) += entry.sequences;
  if (entry.is_background) throttle_.NoteStart(entry.sequences);
}

}  // namespace kvkeep
