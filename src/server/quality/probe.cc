#include "server/quality/probe.h"

#include <fmt/format.h>

#include <algorithm>
#include <memory>

#include "server/quality/pass.h"

namespace kvkeep::quality {

template <typename Visit>
Status Probe::RunChunk(Executor& executor, int32_t index, const Visit& visit) {
  const std::vector<Token> chunk = subject_->text.Chunk(index, chunk_tokens_);
  const std::string setting = Describe(FormatsOf(executor.info().layout));
  Pass pass(executor, chunk_tokens_);
  ++passes_;
  for (const Stretch stretch : SplitChunk(chunk_tokens_, executor.info().max_step_tokens)) {
    subject_->progress(
        fmt::format("Pass {}, token {} of {}: {}", passes_, stretch.begin, chunk_tokens_, setting));
    const Result<LogitRows> rows = pass.Run(chunk, stretch);
    if (!rows) return Fail(rows.error());
    for (size_t row = 0; row < rows->size(); ++row) {
      visit((*rows)[row], chunk[stretch.begin + row + 1]);
    }
  }
  return {};
}

Result<Probe> Probe::Create(const Subject& subject) {
  const Result<std::unique_ptr<Executor>> executor = subject.create_executor({KvFormat()});
  if (!executor) return Fail(executor.error());
  Probe probe(subject);
  probe.chunk_tokens_ = std::min(kChunkTokens, (*executor)->info().max_model_len);
  for (int32_t index = 0; index < kChunks; ++index) {
    std::vector<Prediction>& predictions = probe.reference_.emplace_back();
    const Status ran =
        probe.RunChunk(**executor, index, [&](std::span<const float> logits, Token next) {
          probe.reference_loss_.Add(predictions.emplace_back(logits), logits, next);
        });
    if (!ran) return Fail(ran.error());
  }
  return probe;
}

Result<Loss> Probe::Measure(const Formats& formats, int32_t chunks) {
  if (std::ranges::none_of(formats, &KvFormat::quantised)) return reference_loss_;
  std::vector<Loss>& losses = losses_[Describe(formats)];
  if (std::ssize(losses) < chunks) {
    const Result<std::unique_ptr<Executor>> executor = subject_->create_executor(formats);
    if (!executor) return Fail(executor.error());
    for (auto index = static_cast<int32_t>(losses.size()); index < chunks; ++index) {
      Loss loss;
      const Status ran =
          RunChunk(**executor, index, [&](std::span<const float> logits, Token next) {
            loss.Add(reference_[index][loss.positions()], logits, next);
          });
      if (!ran) return Fail(ran.error());
      losses.push_back(loss);
    }
  }
  Loss total;
  for (int32_t index = 0; index < chunks; ++index) total += losses[index];
  return total;
}

}  // namespace kvkeep::quality
