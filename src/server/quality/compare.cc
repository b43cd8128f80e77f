#include "server/quality/compare.h"

#include <fmt/format.h>

#include <utility>

#include "server/quality/pass.h"

namespace kvkeep::quality {
namespace {

Status CompareStretch(std::span<Pass> passes, std::span<const Token> chunk, Stretch stretch,
                      std::span<Loss> losses) {
  std::vector<LogitRows> logits;  // [executor]
  for (Pass& pass : passes) {
    Result<LogitRows> rows = pass.Run(chunk, stretch);
    if (!rows) return Fail(rows.error());
    logits.push_back(std::move(*rows));
  }
  for (size_t row = 0; row < logits.front().size(); ++row) {
    const Prediction reference(logits.front()[row]);
    for (size_t index = 0; index < passes.size(); ++index) {
      losses[index].Add(reference, logits[index][row], chunk[stretch.begin + row + 1]);
    }
  }
  return {};
}

}  // namespace

Result<std::vector<Loss>> Compare(std::span<const std::unique_ptr<Executor>> executors,
                                  const Text& text, Chunking chunking, const Progress& progress) {
  std::vector<Pass> passes;
  for (const auto& executor : executors) passes.emplace_back(*executor, chunking.chunk_tokens);
  std::vector<Loss> losses(executors.size());
  const std::vector<Stretch> stretches =
      SplitChunk(chunking.chunk_tokens, executors.front()->info().max_step_tokens);
  for (int32_t index = 0; index < chunking.chunks; ++index) {
    const std::vector<Token> chunk = text.Chunk(index, chunking.chunk_tokens);
    for (const Stretch stretch : stretches) {
      progress(fmt::format("Comparing: chunk {} of {}, token {} of {}", index + 1, chunking.chunks,
                           stretch.begin, chunking.chunk_tokens));
      if (Status ran = CompareStretch(passes, chunk, stretch, losses); !ran) {
        return Fail(ran.error());
      }
    }
  }
  return losses;
}

}  // namespace kvkeep::quality
