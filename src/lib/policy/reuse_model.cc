#include "lib/policy/reuse_model.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <span>

#include "lib/base/digest.h"
namespace kvkeep {
namespace {

enum Feature {
  kConstant,
  kToolCall,
  kBranches,
  kTurns,
  kGap,
  kMeanGap,
  kAdded,
  kAddedSpread,  // How far from the mean, either way.
  kPrompt,
  kPromptSpread,
  kReply,
  kReplySpread,
};

// The weights are in rows of this length: those that all groups share, and then each group's own.
constexpr int kRowWeights = 88;
enum Row { kFineAge, kCoarseAge, kFineAgeOverGap, kCoarseAgeOverGap, kLine, kRows };
constexpr int kCoarseBands = 4;
constexpr int kMaxBandsFromGap = 16;

// Bands that are told apart: from a 32nd of the pace, to 8,192 times it.
constexpr int kBandsBeforePace = 10;
constexpr int kBandsInUse = 36;

// Before any evidence, the rate is this over the sum of the age and the pace. It falls faster after
// a few paces, so that not every block is expected back in the end.
constexpr double kPriorRate = 0.2;
// No weight is ever surer than so many uses would make it, so all follow traffic that changes.
constexpr float kMemory = 1000;
// A block's best time in the cache is sought up to 16 times its age, or the pace. What a disk may
// gain from it is counted up to 256 times.
constexpr int kWorthBands = 8;
constexpr int kProfitBands = 16;
// Less than this is soon learned again, and not worth a file.
constexpr float kMinSavedGaps = 256;

constexpr std::string_view kSavedHeader = "kvkeep reuse model 1\n";

int AbsoluteBand(double age) {
  const auto shifted = static_cast<uint64_t>(std::clamp(age, 0.0, 0x1p60)) + 2;
  const int shift = std::bit_width(shifted) - 2;
  return 2 * shift + static_cast<int>(shifted >> shift & 1);
}

double AbsoluteBegin(int band) {
  return static_cast<double>((int64_t{2 + band % 2} << band / 2) - 2);
}

// Group -1 is that which all share.
constexpr int RowOf(int group, Row row) { return ((group + 1) * kRows + row) * kRowWeights; }

}  // namespace

ReuseModel::ReuseModel() : weights_(RowOf(kGroups, kFineAge)) {
  static_assert(kBands <= kRowWeights && 2 * kFeatures <= kRowWeights);
  const auto set_row = [&](int group, Row row, float variance) {
    std::fill_n(&weights_[RowOf(group, row)], kRowWeights, Weight{0, variance});
  };
  set_row(-1, kFineAge, 0.1F);
  set_row(-1, kCoarseAge, 0.1F);
  for (int group = 0; group < kGroups; ++group) {
    set_row(group, kFineAge, 0.03F);
    set_row(group, kCoarseAge, 0.03F);
    set_row(group, kFineAgeOverGap, 0.01F);
    set_row(group, kCoarseAgeOverGap, 0.02F);
    Weight* level = &weights_[RowOf(group, kLine)];
    Weight* slope = level + kFeatures;
    std::fill_n(level, kFeatures, Weight{0, 0.05F});
    std::fill_n(slope, kFeatures, Weight{0, 0.03F});
    level[kConstant] = slope[kConstant] = {0, 0.3F};
    // What is believed at first, and a few dozen requests can overturn. A conversation that has
    // gone on is likely to go on, at its own pace, unless it has just taken in a document. A tool's
    // result comes soon.
    level[kTurns].mean = 0.3F;
    level[kAdded].mean = -0.3F;
    level[kMeanGap].mean = -0.2F;
    slope[kMeanGap].mean = 0.2F;
    level[kToolCall] = {0.5F, 0.3F};
    slope[kToolCall] = {-0.5F, 0.3F};
  }
  SetPace();
}

ReuseModel::Features ReuseModel::Describe(const RunTraits& traits, bool typical) {
  Features features;
  features.group = static_cast<int16_t>(2 * static_cast<int>(traits.kind) + (traits.turns > 0));
  std::array<float, kFeatures>& values = features.values;
  // Logarithms less their means have no unit, so neither a block's size nor the clock's matters.
  const auto set = [&](Feature feature, float trait) {
    if (trait <= 0) return;
    const float value = std::log(trait);
    if (typical) {
      counts_[feature] = std::min(counts_[feature] + 1, kMemory);
      means_[feature] += (value - means_[feature]) / counts_[feature];
    }
    if (counts_[feature] > 0) values[feature] = std::clamp(value - means_[feature], -3.0F, 3.0F);
  };
  values[kConstant] = 1;
  values[kToolCall] = traits.ending == ReplyEnding::kToolCall ? 1 : 0;
  values[kBranches] = traits.branches ? 1 : 0;
  set(kTurns, static_cast<float>(traits.turns));
  set(kGap, traits.gap);
  set(kMeanGap, traits.mean_gap);
  set(kAdded, static_cast<float>(traits.added_blocks));
  set(kPrompt, static_cast<float>(traits.prompt_blocks));
  set(kReply, static_cast<float>(traits.reply_tokens));
  for (const Feature spread : {kAddedSpread, kPromptSpread, kReplySpread}) {
    values[spread] = std::abs(values[spread - 1]) - 1;
  }
  if (traits.mean_gap > 0) features.gap_band = static_cast<int16_t>(AbsoluteBand(traits.mean_gap));
  return features;
}

void ReuseModel::ObserveGap(double gap) {
  gaps_seen_ = std::min(gaps_seen_ + 1, kMemory);
  log_pace_ += (static_cast<float>(std::log1p(gap)) - log_pace_) / gaps_seen_;
  if (std::abs(std::exp(log_pace_) / pace_ - 1) > 0.03) SetPace();
}

// One step of Newton's method, in which each weight moves by its share of the uncertainty.
void ReuseModel::Observe(const Features& features, double from_age, double to_age, float waiting,
                         float used) {
  // A use counts as this much waiting too, which bounds the rate where all come at one age.
  constexpr float kMinWait = 1.0F / 16;
  const auto learn = [](Weight& weight, float value, float step, float curvature) {
    const float change = value * weight.variance;
    weight.mean += change * step;
    weight.variance = std::max(weight.variance - change * change * curvature, 1 / kMemory);
  };
  const std::span<Weight> level(&weights_[RowOf(features.group, kLine)], kFeatures);
  const std::span<Weight> slope(level.data() + kFeatures, kFeatures);
  Line variance;
  for (int i = 0; i < kFeatures; ++i) {
    variance.level += features.values[i] * features.values[i] * level[i].variance;
    variance.slope += features.values[i] * features.values[i] * slope[i].variance;
  }

  const Line line = LineOf(features);
  const int first = BandOf(from_age);
  const int last = BandOf(to_age);
  std::array<float, kBands> expected{};
  float damping = 1;
  for (int band = first; band <= last; ++band) {
    const double begin = BandBegin(band);
    const double end = BandBegin(band + 1);
    const double time = std::max(std::min(to_age, end) - std::max(from_age, begin), 0.0);
    const float wait = waiting * static_cast<float>(time / (end - begin));
    expected[band] = (wait + (band == last ? used * kMinWait : 0)) * Rate(features, line, band);
    float uncertainty = variance.level + lateness_[band] * lateness_[band] * variance.slope;
    for (const int term : AgeTermsOf(features, band)) uncertainty += weights_[term].variance;
    damping += expected[band] * uncertainty;
  }
  Line step;
  Line curvature;
  for (int band = first; band <= last; ++band) {
    const float surprise = ((band == last ? used : 0) - expected[band]) / damping;
    const float evidence = expected[band] / damping;
    for (const int term : AgeTermsOf(features, band)) learn(weights_[term], 1, surprise, evidence);
    step = {step.level + surprise, step.slope + lateness_[band] * surprise};
    curvature = {curvature.level + evidence,
                 curvature.slope + lateness_[band] * lateness_[band] * evidence};
  }
  for (int i = 0; i < kFeatures; ++i) {
    learn(level[i], features.values[i], step.level, curvature.level);
    learn(slope[i], features.values[i], step.slope, curvature.slope);
  }
}

// Visits the chance of a use and the expected time in the cache, up to the end of each band.
template <typename Visit>
void ReuseModel::ForEachHorizon(const Features& features, double age, int bands,
                                const Visit& visit) const {
  const Line line = LineOf(features);
  const int first = BandOf(age);
  const int last = std::min(std::max(first, first_band_ + kBandsBeforePace) + bands,
                            first_band_ + kBandsInUse - 1);
  float survival = 1;
  float uses = 0;
  // Room that is taken for a moment still costs another block its place.
  auto time = static_cast<float>(pace_ / 32);
  for (int band = first; band <= last; ++band) {
    const double begin = BandBegin(band);
    const double end = BandBegin(band + 1);
    // The last band in use has all later ages, at a rate that falls as they grow.
    const double width = age < end ? end - begin : age / 2;
    const double left = age < end ? end - std::max(age, begin) : width;
    const float rate = Rate(features, line, band) * static_cast<float>(left / width);
    const float stays = 1 / (1 + rate + rate * rate / 2);  // Nearly exp(-rate).
    const float share_of_time = survival * stays * (1 + rate / 2);
    uses += share_of_time * rate;
    time += share_of_time * static_cast<float>(left);
    survival *= stays;
    visit(uses, time);
  }
}

float ReuseModel::Worth(const Features& features, double age) const {
  float best = 0;
  ForEachHorizon(features, age, kWorthBands,
                 [&](float uses, float time) { best = std::max(best, uses / time); });
  return best;
}

float ReuseModel::Profit(const Features& features, double age, float rent) const {
  float best = 0;
  ForEachHorizon(features, age, kProfitBands,
                 [&](float uses, float time) { best = std::max(best, uses - rent * time); });
  return best;
}

// The header, floats in the machine's byte order, and a digest of both.
std::string ReuseModel::Save() const {
  const auto is_sound = [](Weight weight) { return std::isfinite(weight.mean + weight.variance); };
  if (gaps_seen_ < kMinSavedGaps || !std::ranges::all_of(weights_, is_sound)) return {};
  std::string bytes(kSavedHeader);
  const auto append = [&](const auto& values) {
    const auto raw = std::as_bytes(std::span(values));
    bytes.append(reinterpret_cast<const char*>(raw.data()), raw.size());
  };
  append(std::array{log_pace_, gaps_seen_});
  append(means_);
  append(counts_);
  append(weights_);
  append(Hasher().Add("model", bytes).Finish());
  return bytes;
}

bool ReuseModel::Load(std::string_view bytes) {
  const size_t size = kSavedHeader.size() + sizeof log_pace_ + sizeof gaps_seen_ + sizeof means_ +
                      sizeof counts_ + std::span(weights_).size_bytes() + sizeof(Digest);
  if (bytes.size() != size || !bytes.starts_with(kSavedHeader)) return false;
  const Digest digest =
      Hasher().Add("model", bytes.substr(0, bytes.size() - sizeof digest)).Finish();
  if (std::memcmp(digest.data(), &bytes[bytes.size() - sizeof digest], sizeof digest) != 0) {
    return false;
  }
  bytes.remove_prefix(kSavedHeader.size());
  const auto take = [&](auto values) {
    bytes.remove_prefix(bytes.copy(reinterpret_cast<char*>(values.data()), values.size_bytes()));
  };
  take(std::span(&log_pace_, 1));
  take(std::span(&gaps_seen_, 1));
  take(std::span(means_));
  take(std::span(counts_));
  take(std::span(weights_));
  SetPace();
  return true;
}

void ReuseModel::SetPace() {
  pace_ = std::exp(log_pace_);
  first_band_ = std::clamp(AbsoluteBand(pace_) - kBandsBeforePace, 0, kBands - kBandsInUse);
  for (int band = first_band_; band < first_band_ + kBandsInUse; ++band) {
    const double width = BandBegin(band + 1) - BandBegin(band);
    const double middle = BandBegin(band) + width / 2;
    const double rate = kPriorRate / (middle + pace_) / std::sqrt(1 + middle / pace_ / 4);
    log_prior_[band] = static_cast<float>(std::log(rate * width));
    lateness_[band] = static_cast<float>(std::tanh(std::log2(middle / pace_) / 2));
  }
}

int ReuseModel::BandOf(double age) const {
  return std::clamp(AbsoluteBand(age), first_band_, first_band_ + kBandsInUse - 1);
}

double ReuseModel::BandBegin(int band) const {
  return band == first_band_ ? 0 : AbsoluteBegin(band);
}

ReuseModel::Line ReuseModel::LineOf(const Features& features) const {
  const Weight* level = &weights_[RowOf(features.group, kLine)];
  Line line;
  for (int i = 0; i < kFeatures; ++i) {
    line.level += features.values[i] * level[i].mean;
    line.slope += features.values[i] * level[kFeatures + i].mean;
  }
  return line;
}

std::array<int, ReuseModel::kAgeTerms> ReuseModel::AgeTermsOf(const Features& features, int band) {
  const int from_gap = features.gap_band < 0 ? 0 : band - features.gap_band;
  const int over_gap = std::clamp(from_gap, -kMaxBandsFromGap, kMaxBandsFromGap) + kMaxBandsFromGap;
  const int group = features.group;
  return {RowOf(-1, kFineAge) + band,
          RowOf(-1, kCoarseAge) + band / kCoarseBands,
          RowOf(group, kFineAge) + band,
          RowOf(group, kCoarseAge) + band / kCoarseBands,
          RowOf(group, kFineAgeOverGap) + over_gap,
          RowOf(group, kCoarseAgeOverGap) + (over_gap + 2) / kCoarseBands};
}

// Uses for each band's width of waiting.
float ReuseModel::Rate(const Features& features, Line line, int band) const {
  float log_rate = log_prior_[band] + line.level + line.slope * lateness_[band];
  for (const int term : AgeTermsOf(features, band)) log_rate += weights_[term].mean;
  return std::exp(std::clamp(log_rate, -20.0F, 5.0F));
}

}  // namespace kvkeep
