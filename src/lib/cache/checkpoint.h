// A checkpoint is a sequence's recurrent state at the end of a block, in the pool under that
// block's key. A hit of a model with such state can end nowhere else.
#pragma once

#include <cstdint>

namespace kvkeep {

// Where checkpoints are taken. The last two are baselines, for replays to compare with.
enum class CheckpointRule { kDefault, kEveryBlock, kRequestEnd };

// Why one was taken. Where there are two reasons, the later counts.
enum class CheckpointKind : uint8_t {
  kRolling,      // The last full block of a reply that goes on. The next takes its place.
  kSparse,       // Along a long prompt.
  kResumePoint,  // Where the request expects others to part from it.
  kPromptEnd,
  kReplyEnd,  // Or wherever else the sequence stopped.
  kParted,    // Where prompts have parted.
};

// The requests that led up to one, each of which went on from a checkpoint of the one before.
struct Lineage {
  int32_t turns = 0;
  // As in RunTraits.
  float gap = 0;
  float mean_gap = 0;
};

// What eviction knows of a checkpoint.
struct CheckpointTraits {
  CheckpointKind kind = CheckpointKind::kSparse;
  int32_t saved_tokens = 0;  // That a prompt would have to compute without it.
  int32_t added_tokens = 0;  // Since the checkpoint that its request went on from.
  Lineage lineage;
};

}  // namespace kvkeep
