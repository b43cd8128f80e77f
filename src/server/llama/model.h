// A GGUF model loaded by llama.cpp. No header in this folder that others include needs llama.h.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "kvkeep/executor.h"
#include "kvkeep/layout.h"
#include "kvkeep/result.h"
#include "server/llama/generation_defaults.h"
#include "server/llama/vocabulary.h"

namespace kvkeep {

struct ExecutorOptions {
  int32_t threads = 1;
  int32_t block_tokens = kDefaultBlockTokens;
  int32_t max_step_tokens = 512;
  int32_t max_step_sequences = 64;
  // 0 is the trained context; more than that is an error. Some models choose their RoPE factors by
  // it. The served context is then capped at what one sequence can hold in `kv_cache_bytes`.
  int32_t max_model_len = 0;
  int64_t kv_cache_bytes = 0;
  std::vector<KvFormat> kv_formats;  // One for all layers, or one for each. None is 16 bits.
  // Another build's fingerprint, to report in place of this one's. Quantised KV then needs the
  // constants that are remembered for it, since this build cannot make them.
  std::string numerics_id;
};

// Use it from one thread at a time; its vocabulary and its executors are independent of that.
class Model {
 public:
  // Of a split model, `gguf` is the first part. Refuses, by name, kinds of model that keep anything
  // of earlier tokens but keys, values and the recurrent states of state_nodes.h. The files must
  // fit in `memory_bytes`: they are read now and never again, so what becomes of them later changes
  // nothing.
  static Result<std::unique_ptr<Model>> Load(const std::filesystem::path& gguf,
                                             int64_t memory_bytes = INT64_MAX);
  ~Model();

  const Vocabulary& vocabulary() const;
  GenerationDefaults generation_defaults() const;
  int32_t trained_context() const;  // In tokens.
  int64_t weight_bytes() const;
  // Whether it has latent attention, but a graph that stores each head's keys and values.
  bool expands_latent() const;
  // What the newest executor has reserved besides weights and KV: a step's tensors, logits and
  // scratch. Only the part that steps touch becomes resident.
  int64_t working_bytes() const;

  // The executor borrows the model. Refuses, by name, a model that it cannot run correctly.
  Result<std::unique_ptr<Executor>> CreateExecutor(const ExecutorOptions& options);

 private:
  struct Parts;

  explicit Model(std::unique_ptr<Parts> parts);

  std::unique_ptr<Parts> parts_;
};

}  // namespace kvkeep
