#include "server/quality/fit.h"

#include <algorithm>
#include <cstdint>
#include <span>

namespace kvkeep::quality {
namespace {

constexpr KvFormat kAllInt4 = {KvType::kInt4, KvType::kInt4};
constexpr KvFormat kAllInt8 = {KvType::kInt8, KvType::kInt8};

constexpr int32_t kMaxSplits = 12;
constexpr int32_t kMaxTrials = 6;
// Shares come from differences of noisy figures, so none is believed to be smaller than this.
constexpr double kLeastShare = 0.02;
// Four more bits leave a sixteenth of the error, and KL divergence goes by its square.
constexpr double kInt8Residue = 1.0 / 256;
// A trial this near the bound ends the search, and each miss aims the next this much lower.
constexpr double kNearEnough = 0.95;

double ShareOf(double part, double whole) {
  const double share = part / whole;
  return share > kLeastShare ? std::min(share, 1 - kLeastShare) : kLeastShare;  // A NaN too.
}

// Where the loss of int4 arises, in shares that sum to 1.
struct LossShares {
  std::vector<double> layers;
  double keys = 0;  // The rest is the values'.
};

// Losses of layers add up, so measuring half of a band of layers gives the other half too. The band
// with the most loss is halved each time, which soon isolates a layer that is far worse than the
// rest. Other layers stay at int8, not f16: with 8-bit weights any change to KV flips roundings,
// and that floor must be in every figure for it to cancel.
Result<LossShares> AttributeLoss(int32_t layers, const Evaluators& evaluate) {
  struct Band {
    int32_t begin;
    int32_t end;
    double share;
  };
  const Result<double> floor = evaluate.rough(Formats(layers, kAllInt8));
  if (!floor) return Fail(floor.error());
  const Result<double> whole = evaluate.rough(Formats(layers, kAllInt4));
  if (!whole) return Fail(whole.error());
  const Result<double> keys = evaluate.rough(Formats(layers, {KvType::kInt4, KvType::kInt8}));
  if (!keys) return Fail(keys.error());

  std::vector<Band> bands = {{0, layers, 1}};
  for (int32_t split = 0; split < std::min(kMaxSplits, layers - 1); ++split) {
    Band& worst = *std::ranges::max_element(
        bands, {}, [](const Band& band) { return band.end - band.begin > 1 ? band.share : -1; });
    const int32_t middle = (worst.begin + worst.end) / 2;
    Formats formats(layers, kAllInt8);
    std::fill(formats.begin() + worst.begin, formats.begin() + middle, kAllInt4);
    const Result<double> kl = evaluate.rough(formats);
    if (!kl) return Fail(kl.error());
    const double share = worst.share * ShareOf(*kl - *floor, worst.share * (*whole - *floor));
    const Band rest = {middle, worst.end, worst.share - share};
    worst = {worst.begin, middle, share};
    bands.push_back(rest);
  }
  LossShares shares{.layers = std::vector<double>(layers),
                    .keys = ShareOf(*keys - *floor, *whole - *floor)};
  for (const Band& band : bands) {
    std::fill(shares.layers.begin() + band.begin, shares.layers.begin() + band.end,
              band.share / (band.end - band.begin));
  }
  return shares;
}

// One layer's keys or values, or both where they are the same bytes, go up by one type.
struct Upgrade {
  int32_t layer;
  bool keys;
  bool values;
  KvType type;
  double gain;  // A share of the loss of int4.
  int64_t bytes;
};

// Those that buy the most for a byte come first.
std::vector<Upgrade> RankUpgrades(const std::vector<LayerShape>& layers, const LossShares& shares,
                                  bool up_to_f16) {
  std::vector<Upgrade> upgrades;
  for (int32_t layer = 0; layer < std::ssize(layers); ++layer) {
    const LayerShape& shape = layers[layer];
    const auto add = [&](bool keys, bool values, double share) {
      using enum KvType;
      const auto bytes = [&](KvType type) {
        return shape.kv_heads * VectorBytes(type, keys ? shape.key_dim : shape.value_dim);
      };
      const double loss = shares.layers[layer] * share;
      upgrades.push_back({layer, keys, values, kInt8, loss, bytes(kInt8) - bytes(kInt4)});
      if (!up_to_f16) return;
      upgrades.push_back(
          {layer, keys, values, kF16, loss * kInt8Residue, bytes(kF16) - bytes(kInt8)});
    };
    if (shape.value_in_key) {
      add(true, true, 1);
    } else {
      add(true, false, shares.keys);
      add(false, true, 1 - shares.keys);
    }
  }
  std::ranges::stable_sort(upgrades, std::greater(),
                           [](const Upgrade& upgrade) { return upgrade.gain / upgrade.bytes; });
  return upgrades;
}

Formats Upgraded(size_t layers, std::span<const Upgrade> upgrades) {
  Formats formats(layers, kAllInt4);
  for (const Upgrade& upgrade : upgrades) {
    if (upgrade.keys) formats[upgrade.layer].keys = upgrade.type;
    if (upgrade.values) formats[upgrade.layer].values = upgrade.type;
  }
  return formats;
}

// The first `count` upgrades were measured to leave `kl`.
struct Trial {
  size_t count;
  double kl;
};

// The fewest upgrades, between the two, that should reach `target` if KL falls with their gains.
size_t Interpolate(std::span<const Upgrade> upgrades, Trial miss, Trial hit, double target) {
  double allowed = 0;
  for (size_t index = miss.count; index < hit.count; ++index) allowed += upgrades[index].gain;
  allowed *= (target - hit.kl) / (miss.kl - hit.kl);
  size_t count = hit.count - 1;
  allowed -= upgrades[count].gain;
  while (count - 1 > miss.count && upgrades[count - 1].gain <= allowed) {
    allowed -= upgrades[--count].gain;
  }
  return count;
}

}  // namespace

Result<Formats> FitFormats(const std::vector<LayerShape>& layers, double max_kl,
                           const Evaluators& evaluate) {
  const Result<double> int4 = evaluate.full(Formats(layers.size(), kAllInt4));
  if (!int4) return Fail(int4.error());
  if (*int4 <= max_kl) return Formats(layers.size(), kAllInt4);
  const Result<double> int8 = evaluate.full(Formats(layers.size(), kAllInt8));
  if (!int8) return Fail(int8.error());
  const Result<LossShares> shares = AttributeLoss(static_cast<int32_t>(layers.size()), evaluate);
  if (!shares) return Fail(shares.error());

  // The answer is some prefix of the upgrades. Trials narrow it down between one that missed the
  // bound and one that met it.
  const bool int8_will_do = *int8 <= max_kl;
  const std::vector<Upgrade> upgrades = RankUpgrades(layers, *shares, !int8_will_do);
  Trial miss = {0, *int4};
  Trial hit = {upgrades.size(), int8_will_do ? *int8 : 0};
  double target = max_kl;
  for (int32_t trial = 0; trial < kMaxTrials; ++trial) {
    if (hit.count - miss.count == 1 || hit.kl >= kNearEnough * max_kl) break;
    const size_t count = Interpolate(upgrades, miss, hit, target);
    const Result<double> kl = evaluate.full(Upgraded(layers.size(), {upgrades.data(), count}));
    if (!kl) return Fail(kl.error());
    const bool within = *kl <= max_kl;
    (within ? hit : miss) = Trial{count, *kl};
    target = within ? max_kl : target * kNearEnough * max_kl / *kl;
  }
  return Upgraded(layers.size(), {upgrades.data(), hit.count});
}

}  // namespace kvkeep::quality
