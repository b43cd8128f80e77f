// A request as the scheduler sees it: its sequence, or the branches of its beam search, and the
// record of what it had to compute.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "kvkeep/request.h"
#include "lib/base/instant.h"
#include "lib/cache/sequence.h"
#include "lib/schedule/fair_queue.h"

namespace kvkeep {

struct JobShape {
  int32_t max_tokens = 1;    // To generate. Within the context.
  int32_t width = 1;         // The most sequences that it will have in a step.
  bool needs_width = false;  // Beams do. Forks start with any width, and the rest wait for places.
};

class Job {
 public:
  Job(Ticket ticket, Sequence sequence, const JobShape& shape = {});

  const Ticket& ticket() const { return ticket_; }
  RequestId id() const { return ticket_.id; }
  const JobShape& shape() const { return shape_; }

  // There is more than one only while a beam search decodes. They are of one length.
  std::span<const Sequence> branches() const { return branches_; }
  Sequence& sequence() { return branches_.front(); }
  const Sequence& sequence() const { return branches_.front(); }

  int32_t prompt_tokens() const { return static_cast<int32_t>(was_computed_.size()); }
  int32_t generated_tokens() const;
  int32_t preemptions() const { return preemptions_; }
  Instant progressed_at() const { return progressed_at_; }  // Recomputing does not count.
  Instant started_at() const { return started_at_; }        // Or last resumed.

  // The job starts or resumes, with so many places free for it.
  void Start(Instant now, int32_t places);

  // Prompt tokens in [begin, end) that the job has got past without ever computing them.
  int32_t CachedTokens(int32_t begin = 0, int32_t end = INT32_MAX) const;

  // What the last query no longer saw. Nothing without a bound.
  std::optional<int32_t> DroppedTokens() const;

  // A job computes nothing while its prefix is on its way from a slower tier. The blocks that are
  // held to receive it count towards the memory that the job needs.
  const std::optional<int64_t>& loading_bytes() const { return loading_bytes_; }
  void set_loading_bytes(std::optional<int64_t> bytes) { loading_bytes_ = bytes; }

  // Nor does it compute while its next token is being chosen. It can be preempted meanwhile.
  bool is_choosing() const { return is_choosing_; }
  void set_choosing(bool choosing) { is_choosing_ = choosing; }

  // For every branch. After a failure, some may keep their blocks for the next attempt.
  bool Reserve(int32_t count);

  // The next `count` tokens are computed. Returns how many of them were computed once before.
  int32_t Commit(int32_t count, Instant now);

  // Whether a choice of tokens follows the next `count`.
  bool WantsLogitsAfter(int32_t count) const;

  // Replaces the branches, all of whose tokens are computed, with these continuations of them.
  void Continue(std::vector<Branch> next);

  // A job of width 1, as this one then is, that shares all that is computed.
  Job Fork(RequestId id);

  // Gives up every block. What was computed stays cached until it is evicted.
  void Preempt();

  void LeaveScope();

 private:
  int32_t depth() const { return sequence().num_tokens() - prompt_tokens(); }
  void Apply(std::span<const Branch> next);

  Ticket ticket_;
  JobShape shape_;
  std::vector<Sequence> branches_;
  // Each step of a beam search. After a preemption the job repeats them from its prompt, which
  // rebuilds the same tree in the same memory whether or not anything is still cached.
  std::vector<std::vector<Branch>> history_;
  std::vector<bool> was_computed_;  // [prompt position]
  int32_t furthest_before_preemption_ = 0;
  int32_t preemptions_ = 0;
  Instant progressed_at_;
  Instant started_at_;
  std::optional<int64_t> loading_bytes_;
  bool is_choosing_ = false;
};

}  // namespace kvkeep
