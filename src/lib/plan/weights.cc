#include "lib/plan/weights.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <map>
#include <string>
#include <string_view>

#include "lib/plan/matrices.h"
#include "lib/plan/quantisation.h"

namespace kvkeep::plan {
namespace {

struct Share {
  double parameters = 0;
  double bytes = 0;
};
using SharesByFormat = std::map<std::string, Share>;

Result<WeightFormat> FormatOf(const Matrix& matrix, const ModuleNames& names,
                              Quantisation& quantisation) {
  for (QuantisationScheme& scheme : quantisation.schemes) {
    const Result<std::optional<size_t>> pattern = scheme.patterns.Find(names);
    if (!pattern) return Fail(pattern.error());
    // Only after the search, which marks the patterns that name this matrix as used.
    if (matrix.role == MatrixRole::kExact) continue;
    if (*pattern) {
      if (const auto& format = scheme.formats[**pattern]) return *format;
    } else if (scheme.by_role.contains(matrix.role)) {
      return scheme.by_role.at(matrix.role);
    }
  }
  return WeightFormat();
}

Result<SharesByFormat> Weigh(const Matrices& matrices, Quantisation& quantisation) {
  const bool experts_differ = std::ranges::any_of(quantisation.schemes, [](const auto& scheme) {
    return scheme.patterns.names_single_experts();
  });
  SharesByFormat shares;
  for (const Matrix& matrix : matrices.all) {
    // One expert stands for all, unless a pattern names single ones.
    const int64_t alike = experts_differ ? 1 : matrix.copies;
    for (int64_t copy = 0; copy < matrix.copies; copy += alike) {
      const auto format = FormatOf(matrix, matrices.NamesOf(matrix, copy), quantisation);
      if (!format) return Fail(format.error());
      Share& share = shares[format->name];
      share.parameters += alike * matrix.outputs * matrix.inputs;
      share.bytes += alike * format->Bytes(matrix.outputs, matrix.inputs);
    }
  }
  return shares;
}

// Whether a pattern is about what is never quantised, or is not counted at all.
bool IsBesideTheCount(std::string_view pattern, size_t layers) {
  constexpr auto kWords = std::to_array<std::string_view>(
      {"norm", "bias", "embed", "head", "router", "expert_gate", "conv", "indexers_proj", "vis",
       "image", "audio", "projector", "multi_modal", "mtp"});
  constexpr std::string_view kLayers = "layers.";
  size_t layer = 0;
  if (const size_t at = pattern.find(kLayers); at != std::string_view::npos) {
    std::from_chars(pattern.data() + at + kLayers.size(), pattern.data() + pattern.size(), layer);
  }
  return layer >= layers || pattern.ends_with("gate") || pattern.ends_with("gate$") ||
         std::ranges::any_of(kWords, [&](auto word) { return pattern.find(word) != pattern.npos; });
}

std::vector<std::string> NotesOnFormats(const SharesByFormat& shares,
                                        const Quantisation& quantisation, size_t layers) {
  std::vector<std::string> parts;
  for (const auto& [name, share] : shares) {
    const bool is_plain = name == WeightFormat().name || share.parameters == 0;
    parts.push_back(fmt::format(
        "{:.4g} billion in {}{}", share.parameters / 1e9, name,
        is_plain ? "" : fmt::format(" ({:.3g} bits each)", 8 * share.bytes / share.parameters)));
  }
  std::vector<std::string> notes = {fmt::format(
      "The weights are counted from the config, scales included: {}.", fmt::join(parts, ", "))};
  notes.insert(notes.end(), quantisation.notes.begin(), quantisation.notes.end());
  for (const QuantisationScheme& scheme : quantisation.schemes) {
    std::vector<std::string> unknown = scheme.patterns.Unused();
    std::erase_if(unknown, [&](const auto& pattern) { return IsBesideTheCount(pattern, layers); });
    if (unknown.empty()) continue;
    notes.push_back(fmt::format(
        "The weights may be off: the quantisation names modules that were not found, {} in all, "
        "such as {:?}.",
        unknown.size(), unknown.front().substr(0, 100)));
  }
  return notes;
}

// 0 if that cannot be told, and then a note says why.
int64_t PublishedBytes(const Matrices& matrices, Result<Quantisation> quantisation, size_t layers,
                       std::vector<std::string>& notes) {
  const Result<SharesByFormat> shares =
      quantisation.and_then([&](Quantisation& stated) { return Weigh(matrices, stated); });
  if (!shares) {
    notes.push_back("The quantised weights cannot be counted. " + shares.error().message);
    return 0;
  }
  if (!quantisation->schemes.empty()) notes = NotesOnFormats(*shares, *quantisation, layers);
  double bytes = 0;
  for (const auto& [name, share] : *shares) bytes += share.bytes;
  return std::llround(bytes);
}

}  // namespace

void CountWeights(const Json& config, const Json& side_file,
                  const std::vector<DecoderLayer>& layers, ModelSpec& model) {
  model.stated_kv_type = StatedKvType(config, side_file);
  const Result<Matrices> matrices = ListMatrices(config, layers);
  if (!matrices) {
    model.weights = Fail(matrices.error());
    model.weight_notes = {"The size of the weights is not known. " + matrices.error().message};
    return;
  }
  double parameters = 0;
  double active = 0;
  for (const Matrix& matrix : matrices->all) {
    parameters += matrix.outputs * matrix.inputs * matrix.copies;
    active += matrix.outputs * matrix.inputs * matrix.active_copies;
  }
  model.weights = Weights{.parameters = std::llround(parameters),
                          .active_parameters = std::llround(active),
                          .bytes = PublishedBytes(*matrices, ReadQuantisation(config, side_file),
                                                  layers.size(), model.weight_notes)};
  ConfigFields fields(config);
  if (fields.is_nested()) {
    model.weight_notes.emplace_back(
        "Only the language model is counted, and no image or audio encoder.");
  }
  if (fields.Count("num_nextn_predict_layers", kMaxLayers, 0) > 0) {
    model.weight_notes.emplace_back("The layers for speculative decoding (MTP) are not counted.");
  }
}

}  // namespace kvkeep::plan
