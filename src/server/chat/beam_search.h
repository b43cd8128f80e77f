// The engine's BeamDecoder for replies in text. After one empty part it reports each reply whole,
// the best first, when the search ends. It borrows the vocabulary.
//
// A reply's score is its log-probability over its length to the power of `length_penalty`. The
// search stops when as many replies as it has beams have ended, and no live one scores above the
// worst of them.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "server/chat/reply_builder.h"

namespace kvkeep {

struct BeamOptions {
  int32_t width = 1;
  double length_penalty = 1;
};

class BeamSearch final : public BeamDecoder {
 public:
  // `replies` is at most the width. Of the sampling options, only `top_logprobs` counts.
  BeamSearch(const Vocabulary& vocabulary, ReplyOptions options, const BeamOptions& beams,
             int32_t replies, ReplySink sink);

  int32_t width() const override { return beams_.width; }
  void Admitted() override { sink_.admitted(); }
  std::vector<Branch> Next(std::span<const std::span<const float>> logits) override;
  void Finish(const Outcome& outcome) override;

 private:
  static constexpr int32_t kRoot = -1;

  struct Node {
    int32_t parent;
    Sample sample;
  };

  struct Beam {
    int32_t node = kRoot;
    int32_t length = 0;
    double logprob = 0;
    bool ended = false;
  };

  double Score(const Beam& beam) const;
  Beam Extend(const Beam& beam, const Sample& offered, const TokenLogprob& chosen);
  void KeepBest();
  ReplyPart BuildReply(const Beam& beam, Outcome outcome) const;

  const Vocabulary& vocabulary_;
  const ReplyOptions options_;
  const BeamOptions beams_;
  const size_t replies_;
  const ReplySink sink_;
  Sampler ranker_;
  std::vector<Node> nodes_;
  std::vector<Beam> live_{1};  // In the order of the engine's branches, the best first.
  std::vector<Beam> best_;     // Up to the width, the best first.
};

}  // namespace kvkeep
