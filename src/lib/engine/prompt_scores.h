// Gathers the scores of one request's prompt, from the memo where it can and otherwise from logits.
// Row i is the logits of position i, and gives the score of token i + 1. For the engine's thread.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kvkeep/request.h"
#include "lib/manager/kv_manager.h"

namespace kvkeep {

// How many rows the prompts of one step may have, so that its logits take bounded memory and time.
int32_t PromptRowsInAStep(const ModelInfo& info);

class PromptScores {
 public:
  // Borrows the manager and the group, which has computed nothing yet.
  PromptScores(std::shared_ptr<PromptScorer> scorer, KvManager& manager, const SequenceGroup& kv);

  // Takes what the memo has next, which may have grown since the last call. The group may then hit
  // that far. Not between the plan of a step and its commit.
  void Recall(Instant now);

  // `rows` are the next that it lacks. Any after the last of those is ignored.
  void Add(std::span<const std::span<const float>> rows, Instant now);

  // Hands the scores over. The prompt is computed.
  void Finish();

 private:
  int32_t known_rows() const { return static_cast<int32_t>(scores_.size() / width_); }
  int32_t num_rows() const { return kv_.prompt_tokens() - 1; }
  int32_t block_rows() const { return kv_.sequence().block_tokens(); }
  Digest KeyOf(int32_t block) const;
  void WantTheRest();

  const std::shared_ptr<PromptScorer> scorer_;
  const std::string id_;
  const size_t width_;
  KvManager& manager_;
  const SequenceGroup& kv_;
  std::vector<float> scores_;  // [row][width]
};

}  // namespace kvkeep
