// A step's sequences as the kernels of any device take them, and what became of them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "kvkeep/executor.h"
#include "lib/attention/paged_kv.h"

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

// [sequence] An error for each that has a row in `overflowed`, as AppendKeys fills that in.
inline std::vector<Status> OverflowsBySequence(std::span<const StepSequence> step,
                                               std::span<const uint8_t> overflowed) {
  std::vector<Status> statuses(step.size());
  for (size_t index = 0; index < step.size(); ++index) {
    const std::span rows = overflowed.first(step[index].tokens.size());
    overflowed = overflowed.subspan(rows.size());
    const auto row = std::ranges::find(rows, 1);
    if (row == rows.end()) continue;
    statuses[index] =
        Fail(ErrorCode::kUnsupported,
             "the keys or values at position " +
                 std::to_string(step[index].first_position + (row - rows.begin())) +
                 " overflow: they are NaN, infinite, or too large for the cache's range of 65504");
  }
  return statuses;
}

}  // namespace kvkeep
