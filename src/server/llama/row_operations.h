// The nodes that treat each row by itself: ADD, MUL, RMS_NORM, SwiGLU and ROPE. A ggml without
// vector kernels spends a tenth of a prefill on them. Forms that are rare are left to ggml.
//
// Recurrent layers have many more: activations, scalings, L2_NORM and copies. Those are claimed
// only in models that have such layers, since some round otherwise than ggml's, and the blocks that
// other models have stored would no longer hit.
#pragma once

#include <ggml.h>

#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "server/llama/operation.h"
#include "server/llama/tensors.h"

namespace kvkeep {

class RowOperations {
 public:
  explicit RowOperations(bool has_state) : has_state_(has_state) {}

  // Operations, those made earlier too, then work on this step's positions.
  void BeginStep();

  // Empty for any other node. Call it while no operation runs. Borrows this object.
  Operation For(const ggml_tensor* node);

 private:
  // The angles of a step's tokens, which all layers with the same settings share.
  struct RopeAngles {
    std::vector<int32_t> settings;  // The node's parameters.
    std::vector<float> factors;     // That divide the frequencies.
    std::vector<float> frequencies;
    float magnitude = 1;
    bool interleaved = false;
    std::vector<float> table;  // [token][cosines, sines][channel]
    bool filled = false;
  };

  Operation Rope(const ggml_tensor* node);
  RopeAngles& AnglesOf(const ggml_tensor* rope);
  static void Fill(RopeAngles& angles, std::span<const int32_t> positions, kernels::Team& team);

  bool has_state_;
  std::deque<RopeAngles> angles_;
};

}  // namespace kvkeep
