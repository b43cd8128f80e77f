#include "server/quality/fit.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

namespace kvkeep::quality {
namespace {

constexpr KvFormat kInt4 = {KvType::kInt4, KvType::kInt4};

// Layers whose losses add up, but for a floor under any loss at all.
struct Layers {
  std::vector<double> losses;  // At int4.
  double key_share = 0.7;
  double floor = 0;
  bool latent = false;
  int32_t rough_uses = 0;
  int32_t full_uses = 0;

  double Kl(const Formats& formats) const {
    const auto left = [](KvType type) {
      return type == KvType::kInt4 ? 1 : (type == KvType::kInt8 ? 0.005 : 0);
    };
    double kl = 0;
    for (size_t layer = 0; layer < losses.size(); ++layer) {
      kl += losses[layer] * (key_share * left(formats.at(layer).keys) +
                             (1 - key_share) * left(formats.at(layer).values));
    }
    return kl > 0 ? kl + floor : 0;
  }

  // The rough gauge is off by up to `noise` of its reading.
  Formats Fit(double max_kl, double noise = 0) {
    std::mt19937 random(losses.size());
    const auto rough = [&](const Formats& formats) -> Result<double> {
      ++rough_uses;
      return Kl(formats) * (1 + std::uniform_real_distribution(-noise, noise)(random));
    };
    const auto full = [&](const Formats& formats) -> Result<double> {
      ++full_uses;
      return Kl(formats);
    };
    const LayerShape shape{.kv_heads = 2, .key_dim = 64, .value_dim = 64, .value_in_key = latent};
    return FitFormats(std::vector(losses.size(), shape), max_kl, {rough, full}).value();
  }
};

TEST(FitTest, OneMeasurementIsEnoughWhereInt4WillDo) {
  Layers layers{.losses = std::vector(30, 0.0001)};
  EXPECT_EQ(layers.Fit(0.01), Formats(30, kInt4));
  EXPECT_EQ(layers.rough_uses + layers.full_uses, 1);
}

TEST(FitTest, FindsTheFewLayersOfADeepModelThatCauseTheLoss) {
  Layers layers{.losses = std::vector(80, 0.0001), .key_share = 1};
  layers.losses[0] = 0.2;
  layers.losses[53] = 0.1;
  const Formats formats = layers.Fit(0.01);
  EXPECT_EQ(formats[0].keys, KvType::kInt8);
  EXPECT_EQ(formats[53].keys, KvType::kInt8);
  EXPECT_GE(std::ranges::count(formats, kInt4), 70);
}

TEST(FitTest, WidensValuesWhereTheyAreTheCause) {
  Layers layers{.losses = {0.001, 0.1, 0.001}, .key_share = 0.01};
  EXPECT_EQ(Describe(layers.Fit(0.01)), "int4 in layers 0, 2; int4/int8 in layer 1");
}

TEST(FitTest, KeepsALayerAt16BitsIfInt8IsNotEnoughForIt) {
  Layers layers{.losses = {10, 0.001, 0.001, 0.001}, .latent = true};
  const Formats formats = layers.Fit(0.01);
  EXPECT_EQ(formats[0], KvFormat());
  EXPECT_TRUE(formats[1].quantised() && formats[2].quantised() && formats[3].quantised());
}

TEST(FitTest, FallsBackTo16BitsWhereNothingElseMeetsTheBound) {
  EXPECT_EQ((Layers{.losses = std::vector(12, 0.01)}.Fit(0)), Formats(12));
  EXPECT_EQ((Layers{.losses = std::vector(12, 0.01), .floor = 0.002}.Fit(0.001)), Formats(12));
  const std::vector broken(3, std::numeric_limits<double>::max());
  EXPECT_EQ((Layers{.losses = broken}.Fit(0.01)), Formats(3));
}

TEST(FitTest, MeetsTheBoundWithLittleToSpareInAFixedNumberOfMeasurements) {
  for (uint32_t seed = 0; seed < 100; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    Layers layers{.losses = std::vector<double>(1 + random() % 100), .latent = seed % 5 == 0};
    for (double& loss : layers.losses) loss = std::lognormal_distribution(-7.0, 1.0)(random);
    const double max_kl = layers.Kl(Formats(layers.losses.size(), kInt4)) *
                          std::pow(10, std::uniform_real_distribution(-3.0, 0.0)(random));
    const double kl = layers.Kl(layers.Fit(max_kl, 0.1));
    EXPECT_LE(kl, max_kl);
    EXPECT_TRUE(layers.losses.size() < 20 || kl > 0.4 * max_kl) << kl / max_kl;
    EXPECT_LE(layers.rough_uses, 15);
    EXPECT_LE(layers.full_uses, 8);
  }
}

}  // namespace
}  // namespace kvkeep::quality
