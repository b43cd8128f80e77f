// A libllama context that is just large enough for one step, and shows each node of the step's
// graph to an observer. It borrows the model. Use it from one thread at a time.
#pragma once

#include <llama-cpp.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "kvkeep/executor.h"
#include "kvkeep/result.h"

namespace kvkeep {

// A step's tokens in order, which are the rows of its graph.
struct StepRows {
  explicit StepRows(std::span<const StepSequence> step);

  std::vector<int32_t> tokens;
  std::vector<int32_t> positions;
  std::vector<int32_t> outputs;  // The rows that want logits.
};

class StepContext {
 public:
  static constexpr int32_t kMaxSequences = 256;  // libllama's limit.

  struct Options {
    int32_t tokens = 0;
    int32_t sequences = 0;
    // Its observers switch off every node. Then an assertion that fails in a step is only an error.
    bool computes_nothing = false;
  };

  // Both are called on the thread that calls Decode, while no node is running.
  struct Observer {
    // Sees each node before it runs. If it returns true, the graph pauses after that node.
    std::function<bool(ggml_tensor*)> before;
    std::function<void(ggml_tensor*)> after;  // At each pause.
  };

  static Result<std::unique_ptr<StepContext>> Create(llama_model* model, const Options& options);

  // Runs all of `step` as one graph, whose rows are its tokens in order. Page tables and states are
  // not looked at. Sequence i of the step is libllama's sequence i, unless the model has recurrent
  // state. libllama would then cut the step into several graphs, so it is told that all rows are
  // one sequence. Its positions, masks and recurrences are right only if the step does have one.
  Status Decode(std::span<const StepSequence> step, const Observer& observer);

  // Where the last step's tensors lie. libllama may move them for a graph of a new shape.
  std::span<const std::byte> step_memory() const { return step_memory_; }

  // What libllama has reserved for a step's tensors and logits. Known after the first step.
  int64_t reserved_bytes() const;

  bool merges_sequences() const { return merges_sequences_; }

  llama_memory_t memory() const { return llama_get_memory(context_.get()); }

 private:
  StepContext() = default;

  static bool OnNode(ggml_tensor* node, bool ask, void* self);

  llama_context_ptr context_;
  const Observer* observer_ = nullptr;
  bool computes_nothing_ = false;
  int32_t vocab_size_ = 0;
  std::span<const std::byte> step_memory_;
  std::vector<llama_seq_id> sequence_ids_;  // 0, 1, 2...
  bool merges_sequences_ = false;
};

}  // namespace kvkeep
