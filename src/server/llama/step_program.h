// One step's graph as a list of operations. libllama builds the graph and places its tensors, and
// computes none of it. A program serves every later step with as many rows, and as many that want
// logits, so those steps do not call libllama at all.
#pragma once

#include <ggml.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kvkeep/result.h"
#include "lib/team/team.h"
#include "server/llama/operation.h"
#include "server/llama/operations.h"
#include "server/llama/step_context.h"

namespace kvkeep {

class StepProgram {
 public:
  struct Expected {
    int32_t cache_nodes = 0;  // That append, attend, convolve or scan.
    int32_t vocab_size = 0;
  };

  // `nodes` are those of the graph for `rows` that are to run, in order. The program borrows
  // `operations` and the tensors' memory, but no node.
  static Result<StepProgram> Compile(std::span<const ggml_tensor* const> nodes,
                                     const StepRows& rows, Operations& operations,
                                     Expected expected);

  // False if the graph has an input that only libllama can fill in, such as Llama 4's scales.
  bool reusable() const { return reusable_; }
  bool Fits(const StepRows& rows) const {
    return rows.tokens.size() == rows_ && rows.outputs.size() == logits_.size();
  }

  // Returns the logits of each of `rows.outputs`, which last until any program runs.
  const std::vector<std::span<const float>>& Run(const StepRows& rows, kernels::Team& team) const;

 private:
  struct Instruction {
    Operation operation;
    float* output = nullptr;
    std::span<const std::byte> next_weights;  // Of the first product after this one.
  };

  struct Input {
    std::vector<int32_t> StepRows::* source = nullptr;
    std::span<int32_t> place;
  };

  void AddInputsOf(const ggml_tensor* node, const StepRows& rows);

  std::vector<Instruction> instructions_;
  std::vector<Input> inputs_;
  std::vector<std::span<const float>> logits_;
  size_t rows_ = 0;
  bool reusable_ = true;
};

}  // namespace kvkeep
