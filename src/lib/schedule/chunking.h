// Shares one step's tokens among the running jobs.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "lib/schedule/job.h"

namespace kvkeep {

// The next `tokens` tokens of each of a job's branches.
struct Chunk {
  Job* job = nullptr;
  int32_t tokens = 0;
};

struct StepShape {
  int32_t step_tokens = 0;
  int32_t block_tokens = 0;
  const Job* aged = nullptr;  // Is in every step, whatever its priority.
  int32_t prompt_rows = 1;    // The most rows of logits for all the prompts that are scored.
};

// `jobs` are in order of precedence, with no more branches than `step_tokens`. The result keeps
// that order.
//
// Every decoding job gets its token. The first prefill gets half of what is left, so that it cannot
// starve, and the rest goes by priority and then to the shortest. Of the jobs that need the same
// block, only one computes it: the others wait, and find it in the cache a step later. No
// chunk crosses a drop or a checkpoint. With recurrent state, a job waits for the checkpoint that
// an earlier one is going to take where they part.
//
// Beside another tenant's interactive stream, prompts share an eighth of a step, and less as they
// grow long, since their tokens then cost more.
//
// Background jobs sit out while an interactive prompt is being computed. Otherwise they prefill in
// small chunks, so that the next interactive request does not have to wait long for the step to
// end.
std::vector<Chunk> ShareStep(std::span<Job* const> jobs, const StepShape& shape);

}  // namespace kvkeep
