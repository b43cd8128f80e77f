// A step's sequences as the kernels of any device take them.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/paged_kv.h"
#include "kvkeep/executor.h"

namespace kvkeep {

// [layer group][sequence]. They borrow the step's page tables. The step is not empty.
inline std::vector<std::vector<kernels::PagedSequence>> SequencesByGroup(
    std::span<const StepSequence> step) {
  std::vector<std::vector<kernels::PagedSequence>> groups(step.front().page_tables.size());
  int32_t rows = 0;
  for (const StepSequence& sequence : step) {
    const auto tokens = static_cast<int32_t>(sequence.tokens.size());
    for (size_t group = 0; group < groups.size(); ++group) {
      groups[group].push_back({.pages = sequence.page_tables[group],
                               .first_position = sequence.first_position,
                               .tokens = tokens,
                               .first_row = rows});
    }
    rows += tokens;
  }
  return groups;
}

}  // namespace kvkeep
