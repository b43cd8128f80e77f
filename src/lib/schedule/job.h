// A request as the scheduler sees it: its place in the queue, its progress, and the group of
// sequences that the KV manager keeps for it.
#pragma once

#include <cstdint>
#include <span>

#include "lib/base/instant.h"
#include "lib/manager/sequence_group.h"
#include "lib/schedule/fair_queue.h"
#include "lib/schedule/ngram_drafter.h"

namespace kvkeep {

// A running sequence takes one of the scheduler's `max_running` slots.
struct JobShape {
  int32_t max_tokens = 1;    // To generate. Within the context.
  int32_t width = 1;         // The most sequences that it will have in a step.
  bool needs_width = false;  // Beams do. Forks start with any width, and the rest wait for slots.
};

struct Job {
  RequestId id() const { return ticket.id; }
  const Sequence& sequence() const { return kv.sequence(); }
  int32_t num_branches() const { return static_cast<int32_t>(kv.branches().size()); }

  Ticket ticket;
  const SequenceGroup& kv;
  JobShape shape;
  Instant progressed_at = ticket.arrived_at;  // Recomputing does not count.
  Instant started_at;                         // Or last resumed.
  int32_t preemptions = 0;
  // It computes nothing while its next token is being chosen, but can be preempted meanwhile.
  bool is_choosing = false;

  NgramDrafter drafter;
  std::span<const Token> draft;  // The drafter's, from the plan of a step until its end.
  bool skips_draft = false;      // In its next step.
};

}  // namespace kvkeep
