// The recurrent state of a FakeExecutor. It stands for one number, a hash of the model and of every
// token so far. Each byte of a layer follows from that hash, the position, the layer and its own
// offset, so a state that is stale, torn, misplaced or of another position cannot be read.
#pragma once

#include <cstdint>
#include <span>

#include "kvkeep/executor.h"

namespace kvkeep {

inline uint64_t MixHash(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15 + 1;
  return hash ^ (hash >> 29);
}

// Aborts unless each sequence has the pages that StatePages promises, with an `after` that no other
// sequence of the step reads or writes.
void CheckStatePages(const Layout& layout, std::span<const StepSequence> step);

// The hash in `before`, or `model` at position 0. Aborts unless every layer is whole, and is of
// that hash, this model and the sequence's first position.
uint64_t ReadFakeState(const Layout& layout, uint64_t model, const StepSequence& sequence);

// Fills `after`, for the position that follows the sequence's tokens.
void WriteFakeState(const Layout& layout, uint64_t model, const StepSequence& sequence,
                    uint64_t hash);

// Leaves in `after` what a step that failed may leave there.
void SpoilFakeState(const Layout& layout, const StepSequence& sequence);

}  // namespace kvkeep
