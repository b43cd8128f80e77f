// One attention layer with random queries, keys and values for one sequence. It computes the same
// outputs two ways: plainly in double precision, and by the kernels over hostile pages.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kvkeep/attention_span.h"
#include "kvkeep/kv_format.h"

namespace kvkeep::kernels {

struct LayerOptions {
  const char* name = "";
  int32_t heads = 4;
  int32_t kv_heads = 2;
  int32_t key_dim = 32;
  int32_t value_dim = key_dim;
  bool value_in_key = false;
  AttentionSpan span;
  float soft_cap = 0;
  float max_alibi_bias = 0;
  bool sinks = false;
  float sharpness = 8;  // Times the usual scale, so that weights are far from uniform.
  int32_t tokens = 531;
  KvFormat format;
  bool calibrated = true;  // Whether a quantised layer has constants.
  float key_offset = 0;    // Added to a few channels of every key before RoPE, if there is `rope`.
  bool rope = false;       // On a key's last 16 channels.
  // Blocks that lie within these positions have no page.
  int32_t hole_first = 0;
  int32_t hole_end = 0;
};

struct RunOptions {
  int32_t block_tokens = 16;
  int32_t threads = 1;
};

// Positions [first, first + tokens) of the sequence.
struct Chunk {
  int32_t first;
  int32_t tokens;
};

struct PagedModel {
  explicit PagedModel(const LayerOptions& options);

  // Replaces keys and values by what is read back after they are stored in 16-token blocks.
  PagedModel AsStored() const;

  // [head][value_dim]
  std::vector<double> Reference(int32_t position) const;

  // Runs one step, in which each chunk is a sequence with pages of its own. Every byte that is not
  // written is NaN, and every block that no query sees is a hole. Returns [row][head][value_dim].
  std::vector<float> Run(const std::vector<Chunk>& chunks, const RunOptions& run = {}) const;

  LayerOptions layer;
  // [position][head][dimension]
  std::vector<float> queries;
  std::vector<float> keys;
  std::vector<float> values;
  std::vector<float> sinks;
  std::string constants;
};

}  // namespace kvkeep::kernels
