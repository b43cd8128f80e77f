#include "lib/engine/step_views.h"

namespace kvkeep {

std::span<const StepSequence> StepViews::Build(std::span<const Chunk> plan, const BlockPool& pool,
                                               const Pages& pages) {
  blocks_.clear();
  tables_.clear();
  sequences_.clear();
  // Views point into these vectors, so they must not grow while they are filled.
  size_t tables = 0;
  size_t blocks = 0;
  for (const Chunk& chunk : plan) {
    for (const Sequence& branch : chunk.job->branches()) {
      tables += branch.block_tables().size();
      blocks += branch.block_tables().size() * branch.num_blocks();
    }
  }
  blocks_.reserve(blocks);
  tables_.reserve(tables);

  for (const Chunk& chunk : plan) {
    for (const Sequence& branch : chunk.job->branches()) {
      const int32_t first = branch.num_computed_tokens();
      sequences_.push_back({.tokens = branch.tokens().subspan(first, chunk.tokens),
                            .first_position = first,
                            .page_tables = AddTables(branch.block_tables(), pool, pages),
                            .wants_logits = chunk.job->WantsLogitsAfter(chunk.tokens)});
    }
  }
  return sequences_;
}

std::span<const PageTable> StepViews::BuildTables(std::span<const BlockTable> tables,
                                                  const BlockPool& pool, const Pages& pages) {
  blocks_.clear();
  tables_.clear();
  blocks_.reserve(tables.size() * tables.front().size());
  return AddTables(tables, pool, pages);
}

std::span<const PageTable> StepViews::AddTables(std::span<const BlockTable> tables,
                                                const BlockPool& pool, const Pages& pages) {
  for (const BlockTable& table : tables) {
    for (const BlockLease& lease : table) {
      blocks_.push_back(lease ? pages.At(pool.place(lease.id())).data() : nullptr);
    }
    tables_.emplace_back(std::span(blocks_).last(table.size()));
  }
  return std::span(tables_).last(tables.size());
}

}  // namespace kvkeep
