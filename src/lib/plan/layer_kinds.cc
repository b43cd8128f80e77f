// Which kind each layer is. A config lists them, or implies them by one of many families' rules.
#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <utility>

#include "lib/base/strings.h"
#include "lib/plan/layers.h"
#include "lib/plan/model_spec.h"

namespace kvkeep::plan {
namespace {

using enum LayerKind;
using KindRule = std::function<LayerKind(int64_t layer)>;

LayerKind KindNamed(const std::string& name, const Field& source) {
  static const std::map<std::string, LayerKind> kKinds = {
      {"full_attention", kFull},
      {"attention", kFull},
      {"sliding_attention", kSliding},
      {"chunked_attention", kChunked},
      {"indexed_attention", kIndexed},
      {"deepseek_sparse_attention", kIndexed},
      {"heavily_compressed_attention", kCompressed},
      {"compressed_sparse_attention", kCompressedIndexed},
      {"linear_attention", kRecurrent},
      {"mamba", kRecurrent},
      {"conv", kRecurrent},
      {"mlp", kStateless},
      {"moe", kExperts},
      // Nemotron-H has a letter for each layer.
      {"*", kFull},
      {"m", kRecurrent},
      {"-", kStateless},
      {"e", kExperts}};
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
  if (config.model_type() == "nemotron_h") return kinds;  // transformers goes by the list alone.
  const int64_t layers = config.Count("num_hidden_layers", kMaxLayers).value_or(std::ssize(kinds));
  // A list may go on to the layers for speculative decoding.
  if (std::ssize(kinds) > layers &&
      config.Count("num_nextn_predict_layers", kMaxLayers, 0) == std::ssize(kinds) - layers) {
    kinds.resize(layers);
  }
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

// A config gives the window's size, but often only transformers' code says which layers have it.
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

// Kimi numbers its layers from 1.
KindRule ByFullLayers(const Field& list, int64_t layers) {
  std::set<int64_t> full;
  for (const Field& item : list.Required().Items(kMaxLayers)) {
    full.insert(item.Integer(1, layers).value_or(1) - 1);
  }
  return [=](int64_t layer) { return full.contains(layer) ? kFull : kRecurrent; };
}

KindRule BySparseFlags(const Field& sparse, int64_t layers) {
  const Field flags = sparse["sparse_attention_freq"];
  if (sparse["use_sparse_attention"].Bool() == false) return EveryNthIsFull(1, kFull);
  if (std::cmp_less(flags.ArraySize(), layers)) {
    flags.Reject("must have a number for each layer");
    return EveryNthIsFull(1, kFull);
  }
  return [=](int64_t layer) { return flags[layer].Integer(0, 1) == 1 ? kIndexed : kFull; };
}

// Null unless the family describes its layers in a list of its own. It borrows `config`.
KindRule ByFamilysList(ConfigFields& config, int64_t layers) {
  if (config["o_lora_rank"].present()) {
    return [&](int64_t layer) {
      const int64_t ratio =
          config.OfLayer("compress_ratios", layer).Integer(0, INT32_MAX).value_or(0);
      if (ratio <= 1) return kSliding;
      return ratio == 4 ? kCompressedIndexed : kCompressed;
    };
  }
  if (config.model_type().starts_with("mimo_v2")) {
    return [&](int64_t layer) {
      return config.OfLayer("hybrid_layer_pattern", layer).Integer(0, 1) == 1 ? kSliding : kFull;
    };
  }
  if (config["block_configs"].present()) {
    return [&](int64_t layer) {
      const Field attention = config.OfLayer("block_configs", layer)["attention"];
      const bool is_gone =
          attention["no_op"].Bool() == true || attention["replace_with_linear"].Bool() == true;
      return is_gone ? kStateless : kFull;
    };
  }
  if (config.model_type() == "kimi_linear") {
    return ByFullLayers(config["linear_attn_config"]["full_attn_layers"], layers);
  }
  const Field sparse = config["sparse_attention_config"];
  return sparse.present() ? BySparseFlags(sparse, layers) : KindRule();
}

// The order matters: a hybrid's config may also have a window, which is the last thing to go by.
KindRule ImpliedKinds(ConfigFields& config, int64_t layers) {
  if (KindRule rule = ByFamilysList(config, layers)) return rule;
  if (config.family() != nullptr && config.model_type().find("mamba") != std::string::npos) {
    return [](int64_t) { return kRecurrent; };
  }
  if (config.model_type() == "falcon_h1") return EveryNthIsFull(1, kFull);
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
