// What transformers knows of a `model_type` that a config.json need not say.
#pragma once

#include <string_view>

namespace kvkeep::plan {

// Which layers have a window, where `layer_types` does not say.
enum class WindowRule {
  kEvery,
  kPattern,         // All but each `sliding_window_pattern`-th.
  kFromLayer,       // Those from `max_window_layers` on.
  kEvenBelowLayer,  // The even ones below `max_window_layers`.
  kWithoutRope,     // Those for which `no_rope_layers` is 0.
};

// The matrices of a feed-forward layer.
enum class FeedForward {
  kGated,      // Three.
  kPlain,      // Two, which are four times as wide as the model unless the config says otherwise.
  kOwnLayers,  // Two, in layers that have nothing else.
  kUncounted,  // The model has weights that a plan cannot count.
};

struct Family {
  std::string_view model_types;  // Parted by spaces.
  std::string_view defaults;     // The members of a JSON object.
  WindowRule window_rule = WindowRule::kEvery;
  FeedForward feed_forward = FeedForward::kGated;
  // Further defaults, for a config inside another: transformers leaves out of such a one whatever
  // equals its class's default, even the number of layers.
  std::string_view nested_defaults;
};

// Null if it is not known.
const Family* FindFamily(std::string_view model_type);

}  // namespace kvkeep::plan
