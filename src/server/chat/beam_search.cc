#include "server/chat/beam_search.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

namespace kvkeep {
namespace {

struct Candidate {
  double logprob;
  int32_t parent;
  TokenLogprob chosen;
};

}  // namespace

// Twice the width leaves enough live candidates when some are end tokens.
BeamSearch::BeamSearch(const Vocabulary& vocabulary, ReplyOptions options, const BeamOptions& beams,
                       int32_t replies, ReplySink sink)
    : vocabulary_(vocabulary),
      options_(std::move(options)),
      beams_(beams),
      replies_(replies),
      sink_(std::move(sink)),
      ranker_(
          {.temperature = 0,
           .top_logprobs = std::max(2 * beams.width, options_.sampling.top_logprobs.value_or(0))},
          {}) {}

std::vector<Branch> BeamSearch::Next(std::span<const std::span<const float>> logits) {
  if (nodes_.empty()) sink_.receive(0, {});  // Marks the time of the first token.
  std::vector<Sample> offers;
  std::vector<Candidate> candidates;
  for (int32_t parent = 0; parent < std::ssize(logits); ++parent) {
    for (const TokenLogprob& chosen : offers.emplace_back(ranker_.Next(logits[parent])).top) {
      candidates.push_back({live_[parent].logprob + chosen.logprob, parent, chosen});
    }
  }
  std::ranges::stable_sort(candidates, std::greater(), &Candidate::logprob);

  std::vector<Beam> live;
  std::vector<Branch> branches;
  for (int32_t rank = 0; rank < std::ssize(candidates) && std::ssize(live) < width(); ++rank) {
    const auto& [logprob, parent, chosen] = candidates[rank];
    if (options_.ignore_eos || !vocabulary_.EndsGeneration(chosen.token)) {
      live.push_back(Extend(live_[parent], offers[parent], chosen));
      branches.push_back({parent, chosen.token});
      // An end counts only if it would have been among the beams itself.
    } else if (rank < width()) {
      best_.emplace_back(Extend(live_[parent], offers[parent], chosen)).ended = true;
    }
  }
  live_ = std::move(live);
  KeepBest();
  if (std::ssize(best_) == width() && !live_.empty() &&
      Score(best_.back()) >= Score(live_.front())) {
    branches.clear();
  }
  return branches;
}

void BeamSearch::Finish(const Outcome& outcome) {
  if (outcome.reason != FinishReason::kStop && outcome.reason != FinishReason::kLength) {
    return sink_.receive(0, {.outcome = outcome});
  }
  best_.insert(best_.end(), live_.begin(), live_.end());
  KeepBest();
  for (size_t choice = 0; choice < replies_; ++choice) {
    sink_.receive(choice, BuildReply(best_[std::min(choice, best_.size() - 1)], outcome));
  }
}

double BeamSearch::Score(const Beam& beam) const {
  return beam.logprob / std::pow(beam.length, beams_.length_penalty);
}

BeamSearch::Beam BeamSearch::Extend(const Beam& beam, const Sample& offered,
                                    const TokenLogprob& chosen) {
  const auto shown =
      std::min<ptrdiff_t>(options_.sampling.top_logprobs.value_or(0), std::ssize(offered.top));
  nodes_.push_back({beam.node, {chosen, {offered.top.begin(), offered.top.begin() + shown}}});
  return {static_cast<int32_t>(nodes_.size() - 1), beam.length + 1, beam.logprob + chosen.logprob};
}

void BeamSearch::KeepBest() {
  std::ranges::stable_sort(best_, std::greater(), [this](const Beam& beam) { return Score(beam); });
  best_.resize(std::min<size_t>(best_.size(), width()));
}

ReplyPart BeamSearch::BuildReply(const Beam& beam, Outcome outcome) const {
  std::vector<int32_t> path(beam.length);
  for (int32_t node = beam.node, at = beam.length; node != kRoot; node = nodes_[node].parent) {
    path[--at] = node;
  }
  ReplyBuilder builder(vocabulary_, options_);
  ReplyPart reply;
  for (const int32_t node : path) reply.Append(builder.Add(nodes_[node].sample));
  outcome.reason = beam.ended ? FinishReason::kStop : FinishReason::kLength;
  outcome.completion_tokens = beam.length;
  reply.Append(builder.Finish(outcome));
  return reply;
}

}  // namespace kvkeep
