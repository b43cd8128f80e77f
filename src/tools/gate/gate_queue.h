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
#include "tools/gate/start_meter.h"

namespace kvkeep {

// Of sequences.
struct ClassCounts {
  int32_t interactive = 0;
  int32_t background = 0;

  int32_t& of(bool is_background) { return is_background ? background : interactive; }
  int32_t total() const { return interactive + background; }
};

class GateQueue {
 public:
  static constexpr int64_t kMaxWaitingBytes = 256 << 20;

  struct Decisions {
    std::vector<RequestId> started;  // Each holds its places until it is removed.
    std::vector<RequestId> overflowed;
    std::vector<RequestId> timed_out;
  };

  GateQueue(const AdmissionOptions& options, int32_t max_running);

  // The most that a request of this priority can ever start.
  int32_t MaxSequences(int32_t priority) const;

  // The size of the body stands in for the request's cost, since the gate has no tokenizer.
  void Add(Ticket ticket, int64_t body_bytes);
  void Remove(RequestId id);  // Whether it waits or runs, if it is there.

  void Observe(const std::optional<GaugeReading>& reading) {
    meter_.Observe(reading, running_.total());
  }

  Decisions Decide(Instant now);
  // When time alone may next change what Decide says.
  Instant NextDeadline(Instant now) const;

  const ClassCounts& waiting() const { return waiting_; }
  const ClassCounts& running() const { return running_; }
  const StartMeter& meter() const { return meter_; }

 private:
  struct Entry {
    bool is_background = false;
    int64_t body_bytes = 0;
    int32_t sequences = 1;
    bool is_running = false;
  };

  const Ticket* Aged(Instant now) const;
  const Ticket* NextInTurn(Instant now) const;
  bool HasPlaces(const Ticket& ticket, int32_t max_background) const;
  void Start(RequestId id);

  AdmissionOptions options_;
  int32_t max_running_;
  int32_t max_background_;
  FairQueue queue_;
  StartMeter meter_;
  std::unordered_map<RequestId, Entry> entries_;
  ClassCounts waiting_;
  ClassCounts running_;
  std::optional<RequestId> aged_;  // The one running request that started because of its age.
};

}  // namespace kvkeep
