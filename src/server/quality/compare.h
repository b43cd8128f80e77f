// Runs a text through several executors of one model, a step at a time, so that no more than one
// step's logits are ever held.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "kvkeep/executor.h"
#include "server/quality/formats.h"
#include "server/quality/loss.h"
#include "server/quality/text.h"

namespace kvkeep::quality {

struct Chunking {
  int32_t chunks = 0;
  int32_t chunk_tokens = 0;  // At least 4. The text must hold all the chunks.
};

// Each executor's loss against the first, whose own gives the reference's perplexity.
Result<std::vector<Loss>> Compare(std::span<const std::unique_ptr<Executor>> executors,
                                  const Text& text, Chunking chunking, const Progress& progress);

}  // namespace kvkeep::quality
