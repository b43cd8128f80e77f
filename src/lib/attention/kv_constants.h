// The constants with which one model's KV is quantised, and the tables that kernels read them from.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/layout.h"
#include "kvkeep/result.h"
#include "lib/attention/paged_kv.h"

namespace kvkeep::kernels {

// KvTransform says what these mean.
struct LayerConstants {
  std::vector<int32_t> pairs;      // [key_dim / 2][2]
  std::vector<float> frequencies;  // [key_dim / 2] Radians a position; 0 where there is no RoPE.
  std::vector<float> key_means;    // [KV head][key_dim]
  std::vector<float> key_scales;
  std::vector<float> value_means;  // [KV head][value_dim]; empty if values are part of keys.
  std::vector<float> value_scales;

  bool operator==(const LayerConstants&) const = default;
};

// A stored format, described in docs/internals/quantised-kv.md.
std::string SerializeConstants(const std::vector<LayerConstants>& layers);

// Immutable.
class KvTransforms {
 public:
  // No constants: quantised vectors are only rotated.
  KvTransforms() = default;
  KvTransforms(KvTransforms&&) = default;
  KvTransforms& operator=(KvTransforms&&) = default;

  // Fails unless `bytes` is what SerializeConstants makes for the layers of `layout`. The views
  // serve positions below `max_tokens`.
  static Result<KvTransforms> Parse(std::string_view bytes, const Layout& layout,
                                    int32_t max_tokens);

  // The view of a layer of that layout, which borrows this object.
  PagedLayer View(const Layout& layout, int32_t layer) const;

 private:
  std::vector<LayerConstants> layers_;
  std::map<std::vector<float>, std::vector<float>> cos_sin_;  // By frequencies, which layers share.
};

// How much is left of a unit vector that turns at `frequency`, when it is averaged over a tile.
double TileGain(double frequency);

}  // namespace kvkeep::kernels
