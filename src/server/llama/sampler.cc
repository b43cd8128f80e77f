#include "server/llama/sampler.h"

#include <llama.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <random>
#include <utility>

#include "lib/base/check.h"
#include "server/matmul/rows.h"

namespace kvkeep {
namespace {

// JSON has no infinity, so an impossible token gets this, as it does from OpenAI.
constexpr float kLowestLogprob = -9999;
// A million tokens this far below the likeliest one weigh less together than a float's rounding.
constexpr float kNegligibleLogit = -32;

Token Likeliest(std::span<const float> logits) {
  return static_cast<Token>(kernels::IndexOfLargest(logits));
}

void AddLogprobs(std::span<const float> logits, int32_t alternatives, Sample& sample) {
  const float highest = logits[Likeliest(logits)];
  const double total = Softmax(logits, highest, 1).total_weight();
  const auto log_total = static_cast<float>(std::log(std::max(total, 1.0)));
  const auto logprob = [&](Token token) {
    const float value = logits[token] == highest ? -log_total : logits[token] - highest - log_total;
    return value > kLowestLogprob ? value : kLowestLogprob;
  };
  sample.chosen.logprob = logprob(sample.chosen.token);

  std::vector<TokenLogprob>& top = sample.top;
  for (Token token = 0; alternatives > 0 && token < std::ssize(logits); ++token) {
    const float value = logprob(token);
    if (std::ssize(top) == alternatives) {
      if (value <= top.back().logprob) continue;
      top.pop_back();
    }
    top.insert(std::ranges::upper_bound(top, value, std::greater(), &TokenLogprob::logprob),
               {token, value});
  }
}

double Weight(std::span<const llama_token_data> candidates) {
  double total = 0;
  for (const llama_token_data& candidate : candidates) total += candidate.p;
  return total;
}

// The candidate at which the weights, added in order, pass `share` of their total.
Token TokenAt(std::span<const llama_token_data> candidates, double share) {
  double remaining = share * Weight(candidates);
  for (const llama_token_data& candidate : candidates) {
    remaining -= candidate.p;
    if (remaining < 0) return candidate.id;
  }
  return candidates.back().id;
}

// The fewest of the likeliest candidates that weigh `missing` together. A histogram of logits
// finds the edge, so that only the bin at the edge is sorted.
std::span<llama_token_data> Nucleus(std::span<llama_token_data> candidates, double missing) {
  constexpr int kBins = 1024;
  const auto bin = [](const llama_token_data& candidate) {
    return static_cast<int>(candidate.logit * (kBins / kNegligibleLogit));
  };
  std::array<double, kBins> weights{};
  for (const llama_token_data& candidate : candidates) weights[bin(candidate)] += candidate.p;
  int edge = 0;
  while (edge < kBins - 1 && weights[edge] < missing) missing -= weights[edge++];

  size_t size = 0;
  std::vector<llama_token_data> at_edge;
  for (const llama_token_data candidate : candidates) {
    if (bin(candidate) == edge) at_edge.push_back(candidate);
    candidates[size] = candidate;
    size += bin(candidate) < edge ? 1 : 0;
  }
  std::ranges::stable_sort(at_edge, std::greater(), &llama_token_data::logit);
  for (const llama_token_data& candidate : at_edge) {
    candidates[size++] = candidate;
    missing -= candidate.p;
    if (missing <= 0) break;
  }
  return candidates.first(size);
}

uint64_t FreshSeed() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>()(device);
}

}  // namespace

Softmax::Softmax(std::span<const float> scores, float highest, float temperature)
    : scores_(scores),
      highest_(highest),
      temperature_(temperature),
      weights_before_((scores.size() + kRunTokens - 1) / kRunTokens + 1) {
  float weights[kRunTokens];
  for (size_t run = 0; run + 1 < weights_before_.size(); ++run) {
    weights_before_[run + 1] =
        weights_before_[run] + kernels::WeighLogits(Run(run), highest, temperature, weights);
  }
}

Token Softmax::At(double share) const {
  const double point = share * total_weight();
  const size_t run = std::ranges::upper_bound(weights_before_, point) - weights_before_.begin() - 1;
  float weights[kRunTokens];
  kernels::WeighLogits(Run(run), highest_, temperature_, weights);
  // The run's sum was rounded, so its weights may not reach the point.
  double remaining = point - weights_before_[run];
  size_t chosen = 0;
  for (size_t i = 0; i < Run(run).size() && remaining >= 0; ++i) {
    if (weights[i] > 0) chosen = i;
    remaining -= weights[i];
  }
  return static_cast<Token>(run * kRunTokens + chosen);
}

std::span<const float> Softmax::Run(size_t index) const {
  const std::span rest = scores_.subspan(index * kRunTokens);
  return rest.first(std::min(rest.size(), kRunTokens));
}

// min_p and top_k are libllama's. Its penalties do not tell the prompt from the output, its seeds
// have 32 bits, and its top_p sorts the whole vocabulary when a distribution is flat.
Sampler::Sampler(const SamplingOptions& options, std::span<const Token> prompt)
    : options_(options), random_(options.seed ? *options.seed : FreshSeed()) {
  if (options.min_p > 0)
    filters_.emplace_back(llama_sampler_init_min_p(options.min_p, 1), llama_sampler_free);
  if (options.top_k > 0)
    filters_.emplace_back(llama_sampler_init_top_k(options.top_k), llama_sampler_free);
  if (options.repetition_penalty != 1) prompt_.assign(prompt.begin(), prompt.end());
}

Sample Sampler::Next(std::span<const float> logits) { return Take(logits, Choose(Scores(logits))); }

std::span<const float> Sampler::Scores(std::span<const float> logits) {
  KVKEEP_CHECK(!logits.empty());
  // The repetition penalty covers the prompt's tokens too, and the other two do not.
  for (const Token token : std::exchange(prompt_, {})) times_generated_.try_emplace(token, 0);
  return Penalize(logits);
}

Token Sampler::Choose(std::span<const float> scores) {
  const Token token = Likeliest(scores);
  const bool draws = options_.temperature > 0 && std::isfinite(scores[token]);
  return draws ? Draw(scores, scores[token]) : token;
}

Sample Sampler::Take(std::span<const float> logits, Token token) {
  if (options_.repetition_penalty != 1 || options_.presence_penalty != 0 ||
      options_.frequency_penalty != 0) {
    ++times_generated_[token];
  }
  if (options_.min_tokens > 0) --options_.min_tokens;
  Sample sample{.chosen = {.token = token}};
  if (options_.top_logprobs) AddLogprobs(logits, *options_.top_logprobs, sample);
  return sample;
}

// The result is valid until this thread's next call. Buffers as large as the vocabulary belong to
// the thread, because thousands of samplers may exist at once.
std::span<const float> Sampler::Penalize(std::span<const float> logits) const {
  if (times_generated_.empty() && options_.logit_bias.empty() && options_.min_tokens == 0)
    return logits;
  thread_local std::vector<float> scores;
  scores.assign(logits.begin(), logits.end());
  for (const auto& [token, bias] : options_.logit_bias) scores[token] += bias;
  for (const auto [token, times] : times_generated_) {
    float& score = scores[token];
    score = score > 0 ? score / options_.repetition_penalty : score * options_.repetition_penalty;
    if (times > 0) score -= options_.frequency_penalty * times + options_.presence_penalty;
  }
  if (options_.min_tokens > 0) {
    for (const Token token : options_.end_tokens) scores[token] = -INFINITY;
  }
  return scores;
}

Token Sampler::Draw(std::span<const float> scores, float highest) {
  // Unlike the standard distributions, this is the same in every standard library.
  const double share = std::ldexp(static_cast<double>(random_() >> 11), -53);
  const float top_p = options_.top_p;
  if (!filters_.empty()) {
    const std::span left = Candidates(scores, highest, kNegligibleLogit);
    return TokenAt(top_p < 1 ? Nucleus(left, top_p * Weight(left)) : left, share);
  }
  const Softmax softmax(scores, highest, options_.temperature);
  if (top_p >= 1) return softmax.At(share);
  // All tokens this light weigh less together than what top_p leaves out.
  const double light = (1 - top_p) * softmax.total_weight() / (2.0 * scores.size());
  const float lowest = std::max(kNegligibleLogit, static_cast<float>(std::log(light)));
  const std::span heavy = Candidates(scores, highest, lowest);
  return TokenAt(Nucleus(heavy, top_p * softmax.total_weight()), share);
}

// The tokens with a tempered logit above `lowest` that the filters keep, with their weights.
// They are valid until this thread's next call.
std::span<llama_token_data> Sampler::Candidates(std::span<const float> scores, float highest,
                                                float lowest) const {
  thread_local std::vector<llama_token_data> storage;
  storage.resize(scores.size());
  llama_token_data_array kept{.data = storage.data(), .size = 0, .selected = -1, .sorted = false};
  for (Token token = 0; token < std::ssize(scores); ++token) {
    const float logit = (scores[token] - highest) / options_.temperature;
    // Written whether it is kept or not, since a branch here would be mispredicted.
    kept.data[kept.size] = {.id = token, .logit = logit};
    kept.size += logit > lowest ? 1 : 0;
  }
  for (const auto& filter : filters_) llama_sampler_apply(filter.get(), &kept);
  const std::span candidates(kept.data, kept.size);
  for (llama_token_data& candidate : candidates) candidate.p = std::exp(candidate.logit);
  return candidates;
}

}  // namespace kvkeep
