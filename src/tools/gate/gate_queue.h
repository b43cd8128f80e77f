// Decides which requests go to the upstream, which wait, and which are refused. It deals in ids,
// and takes the time as an argument. Not thread-safe.
//
// A ticket counts one sequence for each choice of each prompt. Each counts as a request of its own
// would, but they start together.
#pragma once

#include <cstdint>
#include <optional>
#include <unordered_map>
#include <vector>

#include "kvkeep/admission.h"
#include "lib/base/instant.h"
#include "lib/schedule/fair_queue.h"
#include "tools/gate/upstream_load.h"

namespace kvkeep {

// Of sequences.
struct ClassCounts {
  int32_t interactive = 0;
  int32_t background = 0;

  int32_t& of(bool is_background) { return is_background ? background : interactive; }
  int32_t total() const { return interactive + background; }
};

// How many background sequences may start on one reading of the upstream's load. A reading shows a
// request only some time after its start, so one low reading must not release a backlog.
class BackgroundThrottle {
 public:
  static constexpr int32_t kMaxStartsPerReading = 64;

  explicit BackgroundThrottle(double watermark) : watermark_(watermark) {}

  // `reading` is empty if the load could not be read. `num_running` counts both classes.
  void Observe(const std::optional<UpstreamLoad>& reading, int32_t num_running);

  // Several sequences may exceed the allowance together, or they would never start, but only if
  // they are likely to fit below the watermark. With none running, usage says nothing of their
  // size.
  bool allows_start(int32_t sequences) const {
    const bool is_first = idle_ && started_ == 0;
    return readable_ && started_ < allowed_ &&
           (sequences == 1 || is_first || started_ + sequences <= room_);
  }
  void NoteStart(int32_t sequences) { started_ += sequences; }

  bool is_readable() const { return readable_; }
  double last_usage() const { return last_usage_; }

 private:
  int32_t Allowance(const UpstreamLoad& reading, int32_t num_running) const;

  Watermark watermark_;
  bool readable_ = false;
  bool idle_ = true;
  double last_usage_ = 0;
  double room_ = 0;      // Below the watermark, in sequences of the running ones' mean size.
  int32_t allowed_ = 0;  // These two are since the last reading.
  int32_t started_ = 0;
};

class GateQueue {
 public:
  static constexpr int64_t kMaxWaitingBytes = 256 << 20;

  struct Decisions {
    std::vector<RequestId> started;  // Each holds its slots until it is removed.
    std::vector<RequestId> overflowed;
    std::vector<RequestId> timed_out;
  };

  GateQueue(const AdmissionOptions& options, int32_t max_running);

  // The most that a request of this priority can ever start.
  int32_t MaxSequences(int32_t priority) const;

  // The size of the body stands in for the request's cost, since the gate has no tokenizer.
  void Add(Ticket ticket, int64_t body_bytes);
  void Remove(RequestId id);  // Whether it waits or runs, if it is there.

  void Observe(const std::optional<UpstreamLoad>& reading) {
    throttle_.Observe(reading, running_.total());
  }

  Decisions Decide(Instant now);
  // When time alone may next change what Decide says.
  Instant NextDeadline(Instant now) const;

  const ClassCounts& waiting() const { return waiting_; }
  const ClassCounts& running() const { return running_; }
  const BackgroundThrottle& throttle() const { return throttle_; }

 private:
  struct Entry {
    bool is_background = false;
    int64_t body_bytes = 0;
    int32_t sequences = 1;
    bool is_running = false;
  };

  const Ticket* Aged(Instant now) const;
  const Ticket* NextToStart(Instant now) const;
  bool HasSlots(const Ticket& ticket, int32_t max_background) const;
  void Start(RequestId id);

  AdmissionOptions options_;
  int32_t max_running_;
  int32_t max_background_;
  FairQueue queue_;
  BackgroundThrottle throttle_;
  std::unordered_map<RequestId, Entry> entries_;
  ClassCounts waiting_;
  ClassCounts running_;
  std::optional<RequestId> aged_;  // The one running request that started because of its age.
};

}  // namespace kvkeep
