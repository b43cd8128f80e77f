#include "lib/attention/paged_model.h"

#include <hwy/base.h>

#include <algorithm>
#include <cmath>
#include <complex>
#include <deque>

#include "lib/attention/attention.h"
#include "lib/attention/calibration.h"
#include "lib/attention/kv_constants.h"
#include "lib/attention/support.h"
#include "lib/memory/buffer.h"
#include "lib/team/team.h"

namespace kvkeep::kernels {
namespace {

constexpr int64_t kOtherLayersBytes = 96;
constexpr std::byte kPoison{0xFF};

float Scale(const LayerOptions& layer) { return layer.sharpness / std::sqrt(1.0F * layer.key_dim); }

// With n the largest power of two of heads, the n
// slopes of n heads, then every other slope of 2n heads.
double Slope(const LayerOptions& layer, int32_t head) {
  if (layer.max_alibi_bias <= 0) return 0;
  int32_t n = 1;
  while (2 * n <= layer.heads) n *= 2;
  const double ratio = std::pow(2.0, -1.0 * layer.max_alibi_bias / n);
  return head < n ? std::pow(ratio, head + 1) : std::pow(std::sqrt(ratio), 2 * (head - n) + 1);
}

HeadsView<const float> View(const std::vector<float>& data, int64_t heads, int64_t dim) {
  return {data.data(), heads * dim, dim};
}

std::vector<double> Scores(const PagedModel& model, int32_t position, int32_t head) {
  const LayerOptions& layer = model.layer;
  const float* query = View(model.queries, layer.heads, layer.key_dim).at(position, head);
  std::vector<double> scores;
  for (int32_t p = layer.span.FirstVisible(position); p <= position; ++p) {
    const float* key =
        View(model.keys, layer.kv_heads, layer.key_dim).at(p, head * layer.kv_heads / layer.heads);
    double score = 0;
    for (int32_t i = 0; i < layer.key_dim; ++i) score += query[i] * double{key[i]} * Scale(layer);
    if (layer.soft_cap != 0) score = layer.soft_cap * std::tanh(score / layer.soft_cap);
    if (p >= layer.hole_first && p < layer.hole_end) score = -INFINITY;
    scores.push_back(score - Slope(layer, head) * (position - p));
  }
  return scores;
}

LayerShape ShapeOf(const LayerOptions& layer) {
  return {layer.kv_heads,     layer.key_dim, layer.value_dim,
          layer.value_in_key, layer.span,    layer.format};
}

// The last channels of a key, which no latent value shares.
Rope RopeOf(const LayerOptions& layer) {
  if (!layer.rope) return {};
  return {.frequencies = {1, 0.3F, 0.1F, 0.03F, 0.01F, 1e-3F, 1e-4F, 1e-5F},
          .first_channel = layer.key_dim - 16};
}

// The offsets lie in the two slowest pairs. Queries are small there, as they are in real models.
void OffsetAndTurn(const LayerOptions& layer, std::vector<float>& rows, int32_t heads, float offset,
                   float factor) {
  const Rope rope = RopeOf(layer);
  const size_t pairs = rope.frequencies.size();
  for (int64_t row = 0; row < int64_t{layer.tokens} * heads; ++row) {
    float* x = &rows[row * layer.key_dim + rope.first_channel];
    const int64_t position = row / heads;
    for (size_t pair = 0; pair < pairs; ++pair) {
      const bool slow = pair + 2 >= pairs;
      const std::complex<double> plain(x[pair] + (slow ? offset : 0), x[pairs + pair]);
      const auto turned =
          plain * std::polar<double>(slow ? factor : 1, 1.0 * rope.frequencies[pair] * position);
      x[pair] = turned.real();
      x[pairs + pair] = turned.imag();
    }
  }
}

// A layer between two others, with the constants that its view borrows.
struct PlacedLayer {
  PlacedLayer(const PagedModel& model, int32_t block_tokens) {
    const Layout layout = Layout::Create({ShapeOf(model.layer)}, block_tokens).value();
    if (!model.constants.empty()) {
      transforms = KvTransforms::Parse(model.constants, layout, model.layer.tokens).value();
    }
    view = transforms.View(layout, 0);
    view.offset_bytes = view.first_offset_bytes = kOtherLayersBytes;
  }

  KvTransforms transforms;
  PagedLayer view;
};

// The pages of one chunk's sequence.
class Pages {
 public:
  Pages(const LayerOptions& layer, int32_t block_tokens, int32_t first_visible, int32_t end)
      : block_tokens_(block_tokens), table_(hwy::DivCeil(end, block_tokens)) {
    const LayerShape shape = ShapeOf(layer);
    for (size_t i = first_visible / block_tokens; i < table_.size(); ++i) {
      const int64_t token_bytes =
          i == 0 ? shape.first_block_bytes_per_token() : shape.bytes_per_token();
      blocks_.emplace_back(2 * kOtherLayersBytes + block_tokens * token_bytes, kPoison);
      table_[i] = blocks_.back().data();
    }
  }

  void Drop(int32_t first, int32_t end) {
    for (int32_t i = first / block_tokens_;
         i < std::min<int64_t>(end / block_tokens_, table_.size()); ++i) {
      table_[i] = nullptr;
    }
  }

  std::span<std::byte* const> table() const { return table_; }

  void ExpectOtherLayersUntouched() const {
    for (const std::span<const std::byte> block : blocks_) {
      EXPECT_EQ(std::ranges::count(block.first(kOtherLayersBytes), kPoison), kOtherLayersBytes);
      EXPECT_EQ(std::ranges::count(block.last(kOtherLayersBytes), kPoison), kOtherLayersBytes);
    }
  }

 private:
  int32_t block_tokens_;
  std::vector<std::byte*> table_;
  std::deque<std::vector<std::byte>> blocks_;
};

}  // namespace

PagedModel::PagedModel(const LayerOptions& options)
    : layer(options),
      queries(RandomFloats(int64_t{layer.tokens} * layer.heads * layer.key_dim, 1)),
      keys(RandomFloats(int64_t{layer.tokens} * layer.kv_heads * layer.key_dim, 2)),
      values(RandomFloats(int64_t{layer.tokens} * layer.kv_heads * layer.value_dim, 3)),
      sinks(RandomFloats(layer.sinks ? layer.heads : 0, 4)) {
  for (float& sink : sinks) sink *= 10;
  OffsetAndTurn(layer, keys, layer.kv_heads, layer.key_offset, 1);
  OffsetAndTurn(layer, queries, layer.heads, 0, layer.key_offset == 0 ? 1 : 0.25F);
  if (!layer.format.quantised() || !layer.calibrated) return;
  for (size_t i = 0; i < values.size(); ++i)
    values[i] += static_cast<float>(i % layer.value_dim % 3);
  const int32_t sampled = std::min(layer.tokens, 200);
  LayerCalibration calibration(ShapeOf(layer), RopeOf(layer));
  calibration.AddKeys(View(keys, layer.kv_heads, layer.key_dim), 0, sampled);
  calibration.AddValues(View(values, layer.kv_heads, layer.value_dim), 0, sampled);
  calibration.AddQueries(View(queries, layer.heads, layer.key_dim), layer.heads, 0, sampled);
  constants = SerializeConstants({calibration.Finish()});
}

PagedModel PagedModel::AsStored() const {
  PagedModel stored = *this;
  if (!layer.format.quantised()) {
    for (std::vector<float>* side : {&stored.keys, &stored.values}) {
      for (float& x : *side) x = hwy::F32FromF16(hwy::F16FromF32(x));
    }
    return stored;
  }
  const PlacedLayer placed(*this, 16);
  const Pages pages(layer, 16, 0, layer.tokens);
  const PagedSequence whole{.pages = pages.table(), .tokens = layer.tokens};
  Team team(1);
  AppendKeys(placed.view, {&whole, 1}, View(keys, layer.kv_heads, layer.key_dim), team);
  AppendValues(placed.view, {&whole, 1}, View(values, layer.kv_heads, layer.value_dim), team);
  for (int64_t i = 0; i < int64_t{layer.tokens} * layer.kv_heads; ++i) {
    const int32_t position = i / layer.kv_heads;
    const int32_t head = i % layer.kv_heads;
    ReadKeys(placed.view, whole.pages, position, head, &stored.keys[i * layer.key_dim]);
    ReadValues(placed.view, whole.pages, position, head, &stored.values[i * layer.value_dim]);
  }
  return stored;
}

std::vector<double> PagedModel::Reference(int32_t position) const {
  const auto stored = layer.value_in_key ? View(keys, layer.kv_heads, layer.key_dim)
                                         : View(values, layer.kv_heads, layer.value_dim);
  std::vector<double> outputs(int64_t{layer.heads} * layer.value_dim);
  for (int64_t head = 0; head < layer.heads; ++head) {
    const std::vector<double> scores = Scores(*this, position, head);
    const double max = std::ranges::max(scores);
    double sum = layer.sinks ? std::exp(sinks[head] - max) : 0;
    for (const double score : scores) sum += std::exp(score - max);
    int32_t p = layer.span.FirstVisible(position);
    for (const double score : scores) {
      const float* value = stored.at(p++, head * layer.kv_heads / layer.heads);
      const double weight = std::exp(score - max) / sum;
      for (int32_t i = 0; i < layer.value_dim; ++i) {
        outputs[head * layer.value_dim + i] += weight * value[i];
      }
    }
  }
  return outputs;
}

std::vector<float> PagedModel::Run(const std::vector<Chunk>& chunks, const RunOptions& run) const {
  const PlacedLayer placed(*this, run.block_tokens);
  const PagedLayer& paged = placed.view;
  const int64_t query_floats = int64_t{layer.heads} * layer.key_dim;
  std::deque<Pages> pages;
  std::vector<PagedSequence> history;
  std::vector<PagedSequence> step;
  std::vector<float> step_queries;
  int32_t rows = 0;
  for (const auto [first, tokens] : chunks) {
    const int32_t visible = layer.span.FirstVisible(first);
    pages.emplace_back(layer, run.block_tokens, visible, first + tokens);
    history.push_back({pages.back().table(), visible, first + tokens - visible, visible});
    step.push_back({pages.back().table(), first, tokens, rows});
    const auto from = queries.begin() + first * query_floats;
    step_queries.insert(step_queries.end(), from, from + tokens * query_floats);
    rows += tokens;
  }

  // Heads are outermost and padded, unlike the queries'.
  const int64_t stride = layer.value_dim + 1;
  std::vector<float> strided(stride * rows * layer.heads, NAN);
  const Attention attention{paged,
                            layer.span,
                            layer.heads,
                            Scale(layer),
                            layer.soft_cap,
                            layer.max_alibi_bias,
                            layer.sinks ? sinks.data() : nullptr,
                            step,
                            View(step_queries, layer.heads, layer.key_dim),
                            {strided.data(), stride, stride * rows}};
  const Buffer scratch(AttentionScratchBytes(paged, layer.heads, layer.tokens, run.threads));
  Poison(scratch.bytes());
  Team team(run.threads);
  AppendKeys(paged, history, View(keys, layer.kv_heads, layer.key_dim), team);
  AppendValues(paged, history, View(values, layer.kv_heads, layer.value_dim), team);
  for (Pages& owned : pages) owned.Drop(layer.hole_first, layer.hole_end);
  Attend(attention, scratch.bytes(), team);
  for (const Pages& owned : pages) owned.ExpectOtherLayersUntouched();

  std::vector<float> outputs;
  for (int32_t i = 0; i < rows * layer.heads; ++i) {
    const float* head = attention.outputs.at(i / layer.heads, i % layer.heads);
    outputs.insert(outputs.end(), head, head + layer.value_dim);
    EXPECT_TRUE(std::isnan(head[layer.value_dim]));
  }
  return outputs;
}

}  // namespace kvkeep::kernels
