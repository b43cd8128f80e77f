// A language model's matrices, from the sizes in its config.json, under the names that its
// checkpoint gives them. Biases and small vectors are left out, and so are the layers for
// speculative decoding.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/result.h"
#include "lib/json/json.h"
#include "lib/plan/layers.h"
#include "lib/plan/module_patterns.h"

namespace kvkeep::plan {

enum class MatrixRole {
  kLinear,
  kExpert,
  kHead,
  kEmbedding,
  kExact,  // Routers, norms and convolutions, which no method quantises.
};

// Sizes are doubles, which cannot overflow and are exact far beyond any real model.
struct Matrix {
  std::string parent;  // Such as "layers.3.self_attn" or "layers.3.mlp.experts". May be empty.
  std::string_view name;
  MatrixRole role = MatrixRole::kLinear;
  double outputs = 0;
  double inputs = 0;
  int64_t copies = 1;         // One for each expert.
  int64_t active_copies = 1;  // Those that one token is multiplied with.
};

struct Matrices {
  std::vector<std::string_view> roots;  // What may come before "layers", the likeliest first.
  std::vector<Matrix> all;

  ModuleNames NamesOf(const Matrix& matrix, int64_t copy) const;
};

// `layers` were read from `document`.
Result<Matrices> ListMatrices(const Json& document, const std::vector<DecoderLayer>& layers);

}  // namespace kvkeep::plan
