#include "plan/layer_kinds.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <map>
#include <string>

#include "base/to_lower.h"
#include "base/trim.h"
#include "plan/model_spec.h"

namespace kvkeep::plan {
namespace {

using enum LayerKind;
using KindRule = std::function<LayerKind(int64_t layer)>;

LayerKind KindNamed(const std::string& name, const Field& source) {
  static const std::map<std::string, LayerKind> kKinds = {{"full_attention", kFull},
                                                          {"attention", kFull},
                                                          {"sliding_attention", kSliding},
                                                          {"chunked_attention", kChunked},
                                                          {"linear_attention", kRecurrent},
                                                          {"mamba", kRecurrent},
                                                          {"mlp", kStateless},
                                                          {"moe", kStateless},
                                                          // Nemotron-H has a letter for each layer.
                                                          {"*", kFull},
                                                          {"m", kRecurrent},
                                                          {"-", kStateless},
                                                          {"e", kStateless}};
  const auto kind = kKinds.find(ToLower(Trim(name)));
  if (kind != kKinds.end()) return kind->second;
  source.Reject(fmt::format("has {:?}, which is not a known kind of layer", name),
                ErrorCode::kUnsupported);
  return kFull;
}

// Empty if the config has no list.
std::vector<LayerKind> ListedKinds(ConfigFields& config) {
  const Field types = config["layer_types"];
  const Field letters = config["hybrid_override_pattern"];
  std::vector<LayerKind> kinds;
  for (size_t i = 0, count = types.ArraySize(kMaxLayers); i < count; ++i) {
    kinds.push_back(KindNamed(types[i].Required().String(64).value_or(""), types[i]));
  }
  if (!types.present()) {
    for (const char letter : letters.String(kMaxLayers).value_or("")) {
      kinds.push_back(KindNamed({letter}, letters));
    }
  }
  const int64_t layers = config.Count("num_hidden_layers", kMaxLayers).value_or(std::ssize(kinds));
  if ((types.present() || letters.present()) && layers != std::ssize(kinds)) {
    (types.present() ? types : letters)
        .Reject(fmt::format("lists {} layers, but num_hidden_layers is {}", kinds.size(), layers));
  }
  return kinds;
}

// Despite its name, `no_rope_layers` has 1 for a layer with RoPE.
KindRule ByRope(ConfigFields& config, int64_t layers, LayerKind with, LayerKind without) {
  const Field list = config["no_rope_layers"];
  const auto listed = static_cast<int64_t>(list.ArraySize(kMaxLayers));
  if (listed >= layers) {
    return
        [=](int64_t layer) { return list[layer].Required().Integer(0, 1) == 1 ? with : without; };
  }
  if (listed > 0) list.Reject("is shorter than num_hidden_layers");
  const int64_t interval = config.RequiredCount("no_rope_layer_interval", kMaxLayers);
  return [=](int64_t layer) { return (layer + 1) % interval != 0 ? with : without; };
}

KindRule EveryNthIsFull(int64_t period, LayerKind others) {
  return [=](int64_t layer) { return (layer + 1) % period == 0 ? kFull : others; };
}

KindRule ByWindowPattern(const Field& pattern) {
  if (!pattern.is_string()) {
    return EveryNthIsFull(pattern.Required().Integer(1, kMaxLayers).value_or(1), kSliding);
  }
  const std::string letters = ToLower(pattern.String(kMaxLayers).value_or(""));
  if (letters.empty() || letters.find_first_not_of("lg") != std::string::npos) {
    pattern.Reject("must be an integer, or letters for local and global layers such as LLLG");
    return EveryNthIsFull(1, kFull);
  }
  return [=](int64_t layer) { return letters[layer % letters.size()] == 'g' ? kFull : kSliding; };
}

KindRule ByWindow(ConfigFields& config, int64_t layers) {
  if (config["use_sliding_window"].Bool() == false ||
      config.Count("sliding_window", INT32_MAX, -1).value_or(0) <= 0) {
    return EveryNthIsFull(1, kFull);
  }
  const Field pattern = config["sliding_window_pattern"];
  if (config.family() == nullptr && !pattern.present()) {
    config["sliding_window"].Reject(
        fmt::format("is set, but it is not known which layers of a {:?} model have the window; add "
                    "layer_types",
                    config.model_type()),
        ErrorCode::kUnsupported);
  }
  const WindowRule rule =
      config.family() != nullptr ? config.family()->window_rule : WindowRule::kPattern;
  if (rule == WindowRule::kPattern || pattern.present()) return ByWindowPattern(pattern);
  if (rule == WindowRule::kWithoutRope) return ByRope(config, layers, kFull, kSliding);
  if (rule == WindowRule::kEvery) return [](int64_t) { return kSliding; };
  const int64_t bound = config.RequiredCount("max_window_layers", kMaxLayers, 0);
  return [=](int64_t layer) {
    const bool slides =
        rule == WindowRule::kFromLayer ? layer >= bound : layer < bound && layer % 2 == 0;
    return slides ? kSliding : kFull;
  };
}

KindRule ImpliedKinds(ConfigFields& config, int64_t layers) {
  if (const auto period = config.Count("attn_layer_period", kMaxLayers)) {
    const int64_t offset = config.RequiredCount("attn_layer_offset", *period - 1, 0);
    return [=](int64_t layer) { return layer % *period == offset ? kFull : kRecurrent; };
  }
  if (config["attn_layer_indices"].present() || config["mamba_d_state"].present()) {
    config["attn_layer_indices"].Required();
    return [attending = config.LayerIndices("attn_layer_indices")](int64_t layer) {
      return attending.contains(layer) ? kFull : kRecurrent;
    };
  }
  if (const auto period = config.Count("full_attention_interval", kMaxLayers)) {
    return EveryNthIsFull(*period, kRecurrent);
  }
  if (config["attention_chunk_size"].present()) return ByRope(config, layers, kChunked, kFull);
  return ByWindow(config, layers);
}

}  // namespace

std::vector<LayerKind> ReadLayerKinds(ConfigFields& config) {
  std::vector<LayerKind> kinds = ListedKinds(config);
  if (!kinds.empty()) return kinds;
  const int64_t layers = config.RequiredCount("num_hidden_layers", kMaxLayers);
  const KindRule rule = ImpliedKinds(config, layers);
  for (int64_t layer = 0; layer < layers; ++layer) kinds.push_back(rule(layer));
  return kinds;
}

}  // namespace kvkeep::plan
