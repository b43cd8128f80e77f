#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "kvkeep/calibration.h"
#include "kvkeep/paged_step.h"
#include "lib/attention/calibration.h"
#include "lib/attention/calibration_text.h"
#include "lib/attention/kv_codec.h"
#include "lib/paged/tensors.h"

namespace kvkeep {
namespace {

// Constants made from stand-ins would be stored, and shared with every other process of the model.
Status CheckInRange(const char* name, const InputTensor& tensor) {
  if (tensor.data == nullptr) return {};
  std::vector<float> buffer;
  const kernels::HeadsView<const float> floats = ReadAsFloats(tensor, buffer);
  for (int64_t row = 0; row < tensor.rows; ++row) {
    for (int64_t head = 0; head < tensor.heads; ++head) {
      if (std::none_of(floats.at(row, head), floats.at(row, head) + tensor.dim, kernels::Overflows))
        continue;
      return Fail(ErrorCode::kInvalidArgument,
                  fmt::format("{} are NaN, infinite or past 65504 in row {}", name, row), name);
    }
  }
  return {};
}

}  // namespace

struct KvCalibration::Layers {
  Layout layout;
  std::vector<kernels::LayerCalibration> samples;
};

std::string_view CalibrationText() { return kCalibrationText; }

Result<KvCalibration> KvCalibration::Create(const Layout& layout, std::span<const Rope> ropes) {
  if (ropes.size() != layout.layers().size()) {
    return Fail(
        ErrorCode::kInvalidArgument,
        fmt::format("there are {} layers, but {} ropes", layout.layers().size(), ropes.size()),
        "ropes");
  }
  auto layers = std::make_unique<Layers>(Layers{layout});
  for (size_t layer = 0; layer < ropes.size(); ++layer) {
    const LayerShape& shape = layout.layers()[layer].shape;
    const Rope& rope = ropes[layer];
    if (rope.first_channel < 0 ||
        rope.first_channel + 2 * std::ssize(rope.frequencies) > shape.key_dim ||
        !std::ranges::all_of(rope.frequencies, [](float x) { return std::isfinite(x); })) {
      return Fail(ErrorCode::kInvalidArgument,
                  fmt::format("the rope of layer {} must have finite frequencies, and lie within "
                              "the {} channels of a key",
                              layer, shape.key_dim),
                  "ropes");
    }
    layers->samples.emplace_back(shape, rope);
  }
  return KvCalibration(std::move(layers));
}

KvCalibration::KvCalibration(std::unique_ptr<Layers> layers) : layers_(std::move(layers)) {}
KvCalibration::KvCalibration(KvCalibration&& other) noexcept = default;
KvCalibration& KvCalibration::operator=(KvCalibration&& other) noexcept = default;
KvCalibration::~KvCalibration() = default;

Status KvCalibration::Add(int32_t layer, int32_t first_position, const InputTensor& queries,
                          const InputTensor& keys, const InputTensor& values) {
  if (Status known = CheckLayer(layers_->layout, layer); !known) return known;
  if (first_position < 0 || keys.rows < 1 || keys.rows > kMaxSequenceTokens - first_position) {
    return Fail(ErrorCode::kInvalidArgument, "there must be rows, at positions from 0 to 2^30",
                "first_position");
  }
  const TensorRules rules{layers_->layout.layers()[layer].shape, keys.rows, Location()};
  return CheckAppend(rules, keys, values)
      .and_then([&] { return CheckQueries(rules, queries); })
      .and_then([&] { return CheckInRange("keys", keys); })
      .and_then([&] { return CheckInRange("values", values); })
      .map([&] {
        kernels::LayerCalibration& samples = layers_->samples[layer];
        const auto rows = static_cast<int32_t>(keys.rows);
        std::vector<float> buffer;
        samples.AddKeys(ReadAsFloats(keys, buffer), first_position, rows);
        samples.AddQueries(ReadAsFloats(queries, buffer), static_cast<int32_t>(queries.heads),
                           first_position, rows);
        if (values.data != nullptr) {
          samples.AddValues(ReadAsFloats(values, buffer), first_position, rows);
        }
      });
}

std::string KvCalibration::Finish() const {
  std::vector<kernels::LayerConstants> constants;
  constants.reserve(layers_->samples.size());
  for (const auto& samples : layers_->samples) constants.push_back(samples.Finish());
  return kernels::SerializeConstants(constants);
}

}  // namespace kvkeep
