// The language model's fields in a config.json, under the names that Llama uses, with its family's
// defaults behind them. As with Field, a fault is kept until `status` is asked, and reading goes on
// with a harmless value. Borrows the document. Not thread-safe.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/result.h"
#include "lib/json/field.h"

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

// What transformers knows of a `model_type` that a config.json need not say.
struct Family {
  std::string_view model_types;  // Parted by spaces.
  std::string_view defaults;     // The members of a JSON object.
  WindowRule window_rule = WindowRule::kEvery;
  FeedForward feed_forward = FeedForward::kGated;
  // Further defaults, for a config inside another: transformers leaves out of such a one whatever
  // equals its class's default, even the number of layers.
  std::string_view nested_defaults;
};

class ConfigFields {
 public:
  explicit ConfigFields(const Json& document);

  const std::string& model_type() const { return model_type_; }
  const Family* family() const { return family_; }  // Null if it is not known.
  bool is_nested() const { return section_ != document_; }

  // A null that the file spells out is absent, and hides the default.
  Field operator[](std::string_view key);

  std::optional<int64_t> Count(std::string_view key, int64_t max, int64_t min = 1) {
    return (*this)[key].Integer(min, max);
  }
  int64_t RequiredCount(std::string_view key, int64_t max, int64_t min = 1) {
    return (*this)[key].Required().Integer(min, max).value_or(min);
  }
  std::set<int64_t> LayerIndices(std::string_view key);
  // The layer's item in a list that must have one.
  Field OfLayer(std::string_view key, int64_t layer);

  // Of the fields that say something: those that are not null, false, 0 or empty.
  std::vector<std::string> KeysInUse() const;
  const Json& section() const { return *section_; }

  // Such as "head_dim = 256", for each default that was read.
  const std::set<std::string>& defaults_used() const { return defaults_used_; }

  void Reject(std::string_view problem, ErrorCode code) const { root_.Reject(problem, code); }
  Status status() const { return root_.status(); }

 private:
  const Json* document_;
  const Json* section_;
  Field root_;
  Field fields_;  // Of the section.
  std::string model_type_;
  const Family* family_ = nullptr;
  std::shared_ptr<const Json> defaults_;
  std::set<std::string> defaults_used_;
};

}  // namespace kvkeep::plan
