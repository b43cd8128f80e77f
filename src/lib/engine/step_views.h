// Turns a plan into the views that an Executor takes, in buffers that are reused between steps.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "kvkeep/executor.h"
#include "lib/cache/block_pool.h"
#include "lib/schedule/chunking.h"
#include "lib/store/pages.h"

namespace kvkeep {

class StepViews {
 public:
  // One view for each branch of each chunk, valid until the next call or until a job changes.
  std::span<const StepSequence> Build(std::span<const Chunk> plan, const BlockPool& pool,
                                      const Pages& pages);

  // The page tables of one sequence, valid as long.
  std::span<const PageTable> BuildTables(std::span<const BlockTable> tables, const BlockPool& pool,
                                         const Pages& pages);

 private:
  std::span<const PageTable> AddTables(std::span<const BlockTable> tables, const BlockPool& pool,
                                       const Pages& pages);

  std::vector<std::byte*> blocks_;
  std::vector<PageTable> tables_;
  std::vector<StepSequence> sequences_;
};

}  // namespace kvkeep
