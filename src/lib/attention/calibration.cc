#include "lib/attention/calibration.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "lib/attention/kv_codec.h"
#include "lib/base/check.h"

namespace kvkeep::kernels {
namespace {

// A sequence's first tokens are unlike all others, and are never quantised.
constexpr int32_t kUnsampledTokens = 16;

int32_t FirstSampledRow(int32_t first_position) {
  return std::max(kUnsampledTokens - first_position, 0);
}

// A channel that was silent on the sample may not be on other text.
void RaiseSmallest(std::vector<double>& powers) {
  std::vector<double> sorted = powers;
  std::ranges::sort(sorted);
  const double least = std::max(1e-5 * sorted[sorted.size() / 2], 1e-20);
  for (double& power : powers) power = std::max(power, least);
}

// Rounding spreads an error of equal size over all scaled channels, in proportion to their total
// variance. This scale makes the error that then reaches a reader of the given power the least.
float BestScale(double variance, double reader_power) {
  return static_cast<float>(
      std::clamp(std::sqrt(std::sqrt(variance / reader_power)), 0x1p-16, 0x1p16));
}

}  // namespace

void LayerCalibration::Moments::Add(double x) {
  count += 1;
  sum += x;
  squares += x * x;
}

LayerCalibration::LayerCalibration(const LayerShape& shape, const Rope& rope)
    : shape_(shape),
      frequencies_(rope.frequencies),
      keys_(static_cast<size_t>(shape.kv_heads) * shape.key_dim),
      values_(shape.value_in_key ? 0 : shape.kv_heads * shape.value_dim),
      queries_(keys_.size()) {
  const auto turned = static_cast<int32_t>(rope.frequencies.size());
  const int32_t end = rope.first_channel + 2 * turned;
  KVKEEP_CHECK(rope.first_channel >= 0 && end <= shape.key_dim);
  // A value is read without its position, so its mean cannot turn.
  if (shape.value_in_key && rope.first_channel < shape.value_dim) frequencies_.assign(turned, 0);
  for (int32_t pair = 0; pair < turned; ++pair) {
    const int32_t first = rope.first_channel + (rope.interleaved ? 2 * pair : pair);
    pairs_.insert(pairs_.end(), {first, first + (rope.interleaved ? 1 : turned)});
  }
  for (int32_t channel = 0; channel < shape.key_dim; ++channel) {
    if (channel < rope.first_channel || channel >= end) pairs_.push_back(channel);
  }
  frequencies_.resize(shape.key_dim / 2);
}

// Keys are turned back to position 0, since only there does a channel have one mean.
void LayerCalibration::AddKeys(HeadsView<const float> keys, int32_t first_position,
                               int32_t tokens) {
  for (int32_t row = FirstSampledRow(first_position); row < tokens; ++row) {
    for (size_t pair = 0; pair < frequencies_.size(); ++pair) {
      const double angle = double{frequencies_[pair]} * (first_position + row);
      const double cosine = std::cos(angle);
      const double sine = std::sin(angle);
      const int32_t a = pairs_[2 * pair];
      const int32_t b = pairs_[2 * pair + 1];
      for (int64_t head = 0; head < shape_.kv_heads; ++head) {
        const double x = Storable(keys.at(row, head)[a]);
        const double y = Storable(keys.at(row, head)[b]);
        keys_[head * shape_.key_dim + a].Add(x * cosine + y * sine);
        keys_[head * shape_.key_dim + b].Add(y * cosine - x * sine);
      }
    }
  }
}

void LayerCalibration::AddValues(HeadsView<const float> values, int32_t first_position,
                                 int32_t tokens) {
  for (int32_t row = FirstSampledRow(first_position); row < tokens; ++row) {
    for (int64_t i = 0; i < std::ssize(values_); ++i) {
      values_[i].Add(Storable(values.at(row, i / shape_.value_dim)[i % shape_.value_dim]));
    }
  }
}

void LayerCalibration::AddQueries(HeadsView<const float> queries, int32_t heads,
                                  int32_t first_position, int32_t tokens) {
  for (int32_t row = FirstSampledRow(first_position); row < tokens; ++row) {
    for (int64_t head = 0; head < heads; ++head) {
      Moments* moments = &queries_[head * shape_.kv_heads / heads * shape_.key_dim];
      for (int32_t i = 0; i < shape_.key_dim; ++i)
        moments[i].Add(Storable(queries.at(row, head)[i]));
    }
  }
}

LayerConstants LayerCalibration::Finish() const {
  LayerConstants constants{.pairs = pairs_, .frequencies = frequencies_};
  for (int32_t head = 0; head < shape_.kv_heads; ++head) {
    FinishKeys(head, constants);
    if (!shape_.value_in_key) FinishValues(head, constants);
  }
  return constants;
}

void LayerCalibration::FinishKeys(int32_t kv_head, LayerConstants& constants) const {
  const Moments* keys = &keys_[static_cast<size_t>(kv_head) * shape_.key_dim];
  const Moments* queries = &queries_[static_cast<size_t>(kv_head) * shape_.key_dim];
  std::vector<double> variances(shape_.key_dim);
  std::vector<double> powers(shape_.key_dim);
  for (size_t row = 0; row < pairs_.size(); ++row) {
    const int32_t channel = pairs_[row];
    const double frequency = row / 2 < frequencies_.size() ? frequencies_[row / 2] : 0;
    // RoPE trades a pair's two channels for each other, so they share a scale.
    for (const int32_t source : {channel, frequency == 0 ? channel : pairs_[row ^ 1]}) {
      const double removed = TileGain(frequency) * keys[source].Mean();
      variances[channel] += (keys[source].Power() - removed * removed) / 2;
      powers[channel] += queries[source].Power() / 2;
    }
  }
  if (shape_.value_in_key) {  // The output reads all of these channels alike.
    const std::span latent = std::span(powers).first(shape_.value_dim);
    const double mean = std::accumulate(latent.begin(), latent.end(), 0.0) / shape_.value_dim;
    for (double& power : latent) power += mean;
  }
  RaiseSmallest(variances);
  RaiseSmallest(powers);
  for (int32_t i = 0; i < shape_.key_dim; ++i) {
    constants.key_means.push_back(static_cast<float>(keys[i].Mean()));
    constants.key_scales.push_back(BestScale(variances[i], powers[i]));
  }
}

void LayerCalibration::FinishValues(int32_t kv_head, LayerConstants& constants) const {
  std::vector<double> variances;
  for (const Moments& value : std::span(values_).subspan(
           static_cast<size_t>(kv_head) * shape_.value_dim, shape_.value_dim)) {
    constants.value_means.push_back(static_cast<float>(value.Mean()));
    variances.push_back(value.Power() - value.Mean() * value.Mean());
  }
  RaiseSmallest(variances);
  for (const double variance : variances) constants.value_scales.push_back(BestScale(variance, 1));
}

}  // namespace kvkeep::kernels
