// The kernels' speed, beside this machine's memory bandwidth and FP32 peak on the same threads.
// Each benchmark reports `bytes_per_second`, `flops_per_second` or both. Beside Google Benchmark's
// flags it takes --threads=N, whose default is every core, and --instruction-set=NAME.
#include <benchmark/benchmark.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <numeric>
#include <random>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "lib/attention/attention.h"
#include "lib/attention/kv_transform.h"
#include "lib/attention/numerics.h"
#include "lib/memory/buffer.h"
#include "lib/team/team.h"
#include "machine_limits.h"
#include "server/matmul/product.h"
#include "server/scan/scan.h"

namespace kvkeep::kernels {
namespace {

// Far more than a last-level cache, so what cycles through it comes from memory.
constexpr int64_t kMemoryBytes = int64_t{512} << 20;
constexpr int64_t kTaskBytes = int64_t{1} << 20;

int32_t threads = std::max(1U, std::thread::hardware_concurrency());

Team& Threads() {
  static Team team(threads);
  return team;
}

// Stands in for both weights and pages. Any two or four of these bytes are a normal, smallish float
// in every format, and speed depends on nothing else about them.
std::span<std::byte> Memory() {
  static const Buffer buffer = [] {
    Buffer filled(kMemoryBytes);
    auto* words = reinterpret_cast<uint64_t*>(filled.bytes().data());
    std::generate_n(words, kMemoryBytes / 8, [random = std::mt19937_64(threads)]() mutable {
      return (random() & 0x8787878787878787) | 0x3030303030303030;
    });
    return filled;
  }();
  return buffer.bytes();
}

std::vector<float> RandomFloats(int64_t count) {
  std::vector<float> values(count);
  std::mt19937 random(count);
  std::ranges::generate(values, [&] { return std::normal_distribution<float>()(random); });
  return values;
}

void ReportRate(benchmark::State& state, const std::string& name, double per_iteration) {
  state.counters[name + "_per_second"] = {per_iteration,
                                          benchmark::Counter::kIsIterationInvariantRate};
}

void MemoryBandwidth(benchmark::State& state) {
  const std::span<const std::byte> memory = Memory();
  while (state.KeepRunning()) {
    Threads().ForEachNear(kMemoryBytes / kTaskBytes, [&](int64_t task) {
      benchmark::DoNotOptimize(ReadAll(memory.subspan(task * kTaskBytes, kTaskBytes)));
    });
  }
  ReportRate(state, "bytes", kMemoryBytes);
}

void Fp32Peak(benchmark::State& state) {
  const int64_t tasks = int64_t{100} * threads;
  std::atomic<int64_t> flops_per_task = 0;
  while (state.KeepRunning()) {
    Threads().ForEach(tasks, [&](int64_t) { flops_per_task = SpinMultiplyAdds(100'000); });
  }
  ReportRate(state, "flops", flops_per_task * tasks);
}

// The seven matrices of a SmolLM2-135M layer, as [rows, columns].
using LayerMatrices = std::vector<std::pair<int64_t, int64_t>>;
const LayerMatrices kSmolLayer = {{576, 576},  {192, 576},  {192, 576}, {576, 576},
                                  {1536, 576}, {1536, 576}, {576, 1536}};
// Of Qwen3-0.6B, whose rows are whole blocks of a K-quant.
const LayerMatrices kQwenLayer = {{2048, 1024}, {1024, 1024}, {1024, 1024}, {1024, 2048},
                                  {3072, 1024}, {3072, 1024}, {1024, 3072}};
constexpr int64_t kWidestMatrix = 3072;

// Takes `tokens` through layers of distinct weights. Few tokens pass through all of Memory().
void Products(benchmark::State& state, const LayerMatrices& layer, WeightFormat format,
              int64_t tokens) {
  const std::vector<float> inputs = RandomFloats(tokens * kWidestMatrix);
  const Buffer outputs(tokens * kWidestMatrix * sizeof(float));
  const Buffer scratch(ProductScratchBytes(kWidestMatrix, threads));
  std::vector<Product> products;
  int64_t bytes = 0;
  double flops = 0;
  while (bytes < kMemoryBytes * 9 / 10 && flops < 1e10) {
    for (const auto& [rows, columns] : layer) {
      const WeightShape shape{format, rows, columns};
      products.push_back({{shape, &Memory()[bytes]},
                          tokens,
                          {inputs.data(), columns},
                          {reinterpret_cast<float*>(outputs.bytes().data()), rows}});
      bytes += PackedBytes(shape);
      flops += 2.0 * rows * columns * tokens;
    }
  }
  while (state.KeepRunning()) {
    for (const Product& product : products) Multiply(product, scratch.bytes(), Threads());
  }
  ReportRate(state, "bytes", bytes);
  ReportRate(state, "flops", flops);
}

struct AttentionCase {
  int32_t heads;
  int32_t kv_heads;
  int32_t head_dim;
  int32_t context;        // Tokens in each sequence, the step's included.
  int32_t tokens = 1;     // Of each sequence in the step.
  int32_t sequences = 1;  // In the step. They share all their blocks.
  KvType type = KvType::kF16;
  bool cached = false;  // All pages are one block, so only the arithmetic takes time.
};

// A layer with constants, as a served model's has if it is quantised. Speed depends only on how the
// channels are paired, which is as in Qwen.
class CalibratedLayer {
 public:
  explicit CalibratedLayer(const AttentionCase& shape)
      : ones_(int64_t{shape.head_dim} * (shape.context + 16 * kCosSinTiles) / 16, 1),
        pairs_(shape.head_dim) {
    const int32_t dim = shape.head_dim;
    for (int32_t i = 0; i < dim; ++i) pairs_[i] = (i + i % 2 * dim) / 2;
    const ChannelConstants constants{ones_.data(), ones_.data()};
    layer_ = {16, 0, shape.kv_heads, dim, dim, false, {shape.type, shape.type}};
    layer_.transform = {constants, constants, pairs_.data(), ones_.data()};
  }

  const PagedLayer& view() const { return layer_; }

 private:
  std::vector<float> ones_;
  std::vector<int32_t> pairs_;
  PagedLayer layer_;
};

// Stores the keys and values of one layer, in pages that stay in a cache.
void Appends(benchmark::State& state, AttentionCase shape) {
  const CalibratedLayer layer(shape);
  const int64_t row_floats = int64_t{shape.kv_heads} * shape.head_dim;
  const std::vector<float> rows = RandomFloats(row_floats * shape.context);
  const int64_t block_bytes =
      int64_t{16} * shape.kv_heads * 2 * VectorBytes(KvType::kF16, shape.head_dim);
  std::vector<std::byte*> pages(shape.context / 16);
  const Buffer memory(std::ssize(pages) * block_bytes);
  for (size_t i = 0; i < pages.size(); ++i) pages[i] = &memory.bytes()[i * block_bytes];
  const PagedSequence sequence{pages, 0, shape.context};
  const HeadsView<const float> view{rows.data(), row_floats, shape.head_dim};
  while (state.KeepRunning()) {
    AppendKeys(layer.view(), {&sequence, 1}, view, Threads());
    AppendValues(layer.view(), {&sequence, 1}, view, Threads());
  }
  ReportRate(state, "bytes", 2 * std::span(rows).size_bytes());
}

// Runs one step on each layer of many sequences, whose blocks lie shuffled in Memory().
void Attentions(benchmark::State& state, AttentionCase shape) {
  constexpr int32_t kLayers = 30;
  const auto [heads, kv_heads, dim, context, tokens, sequences, type, cached] = shape;
  const int64_t layer_bytes = int64_t{16} * kv_heads * 2 * VectorBytes(type, dim);
  // The spare block is room for a first block, which is larger.
  std::vector<std::byte*> blocks(kMemoryBytes / (kLayers * layer_bytes) - 1);
  for (size_t i = 0; i < blocks.size(); ++i) blocks[i] = &Memory()[i * kLayers * layer_bytes];
  std::ranges::shuffle(blocks, std::mt19937(context));
  if (cached) std::ranges::fill(blocks, Memory().data());

  const int64_t row_floats = int64_t{heads} * dim;
  const std::vector<float> queries = RandomFloats(row_floats * tokens * sequences);
  std::vector<float> outputs(queries.size());
  const CalibratedLayer layer(shape);
  const Attention common{.layer = layer.view(),
                         .heads = heads,
                         .scale = 0.125F,
                         .queries = {queries.data(), row_floats, dim},
                         .outputs = {outputs.data(), row_floats, dim}};
  const Buffer scratch(AttentionScratchBytes(common.layer, heads, context, threads));
  const double step_flops = 4.0 * row_floats * sequences * tokens * (context - (tokens - 1) / 2.0);
  const int64_t pages = context / 16;
  const int64_t steps = std::min<int64_t>(blocks.size() / pages * kLayers, 1e10 / step_flops + 1);

  while (state.KeepRunning()) {
    std::vector<PagedSequence> batch(shape.sequences);
    Attention attention = common;
    attention.sequences = batch;
    for (int64_t step = 0; step < steps; ++step) {
      for (int32_t i = 0; i < shape.sequences; ++i) {
        batch[i] = {std::span(blocks).subspan(step / kLayers * pages, pages),
                    shape.context - shape.tokens, shape.tokens, i * shape.tokens};
      }
      GroupSharers(batch, 16);
      attention.layer.offset_bytes = attention.layer.first_offset_bytes =
          cached ? 0 : step % kLayers * layer_bytes;
      Attend(attention, scratch.bytes(), Threads());
    }
  }
  ReportRate(state, "bytes", steps * pages * layer_bytes);
  ReportRate(state, "flops", steps * step_flops);
}

// Takes `tokens` of one sequence through a scan in each of many layers. One token passes through
// kMemoryBytes of state, which it reads and writes.
template <typename Call>
void RunScans(benchmark::State& state, Call call, int64_t state_floats, int64_t flops_per_float,
              int64_t tokens) {
  const int64_t state_bytes = state_floats * int64_t{sizeof(float)};
  const int64_t layers = std::max<int64_t>(1, kMemoryBytes / state_bytes / tokens);
  const Buffer states(layers * state_bytes);
  std::ranges::fill(states.bytes(), std::byte{0});
  std::vector<float> outputs(tokens * call.outputs.row_stride);
  call.outputs.data = outputs.data();
  while (state.KeepRunning()) {
    for (int64_t layer = 0; layer < layers; ++layer) {
      auto* floats = reinterpret_cast<float*>(&states.bytes()[layer * state_bytes]);
      const ScanSequence sequence{0, tokens, floats, floats};
      call.sequences = {&sequence, 1};
      Scan(call, Threads());
    }
  }
  ReportRate(state, "bytes", layers * state_bytes);
  ReportRate(state, "flops", layers * tokens * state_floats * flops_per_float);
}

// A `head_dim` of 1 is Mamba-1, whose exponentials are not counted.
void SelectiveScans(benchmark::State& state, int64_t heads, int64_t head_dim, int64_t state_dim,
                    int64_t tokens) {
  const int64_t channels = heads * head_dim;
  const int64_t stride = channels + 2 * state_dim;
  const std::vector<float> inputs = RandomFloats(tokens * stride);
  const std::vector<float> a(heads * state_dim, -1);
  const SelectiveScan scan{.heads = heads,
                           .head_dim = head_dim,
                           .state_dim = state_dim,
                           .a = a.data(),
                           .a_per_element = head_dim == 1,
                           .x = {inputs.data(), stride},
                           .dt = {inputs.data(), heads},
                           .b = {&inputs[channels], stride},
                           .c = {&inputs[channels + state_dim], stride},
                           .outputs = {nullptr, channels}};
  RunScans(state, scan, channels * state_dim, 5, tokens);
}

void DeltaRules(benchmark::State& state, int64_t heads, int64_t dim, int64_t tokens) {
  const int64_t stride = heads * dim;
  const std::vector<float> inputs = RandomFloats(3 * tokens * stride);
  const float gate = -0.1F;
  const float beta = 0.5F / static_cast<float>(dim);  // The keys are not normalised.
  const DeltaRule rule{.heads = heads,
                       .head_dim = dim,
                       .key_heads = heads,
                       .queries = {inputs.data(), stride, dim},
                       .keys = {&inputs[tokens * stride], stride, dim},
                       .values = {&inputs[2 * tokens * stride], stride, dim},
                       .gates = {&gate},
                       .betas = {&beta},
                       .outputs = {nullptr, stride, dim}};
  RunScans(state, rule, stride * dim, 7, tokens);
}

template <typename... Arguments>
void Add(const std::string& name, Arguments&&... arguments) {
  benchmark::RegisterBenchmark(name, std::forward<Arguments>(arguments)...)
      ->UseRealTime()
      ->Unit(benchmark::kMillisecond);
}

void AddBenchmarks() {
  Add("MemoryBandwidth", MemoryBandwidth);
  Add("Fp32Peak", Fp32Peak);
  for (const auto& [name, format] : {std::pair{"Q8_0", WeightFormat::kQ8_0},
                                     {"F16", WeightFormat::kF16},
                                     {"BF16", WeightFormat::kBF16}}) {
    Add(std::string("DecodeProducts/") + name, Products, kSmolLayer, format, 1);
    Add(std::string("PrefillProducts/") + name, Products, kSmolLayer, format, 512);
  }
  Add("BatchProducts/Q8_0/tokens:8", Products, kSmolLayer, WeightFormat::kQ8_0, 8);
  Add("BatchProducts/Q8_0/tokens:16", Products, kSmolLayer, WeightFormat::kQ8_0, 16);
  for (const auto& [name, format] : {std::pair{"Q8_0", WeightFormat::kQ8_0},
                                     {"Q4_0", WeightFormat::kQ4_0},
                                     {"Q5_0", WeightFormat::kQ5_0},
                                     {"MXFP4", WeightFormat::kMxfp4},
                                     {"Q4_K", WeightFormat::kQ4_K},
                                     {"Q5_K", WeightFormat::kQ5_K},
                                     {"Q6_K", WeightFormat::kQ6_K}}) {
    for (const int64_t tokens : {1, 16, 512}) {
      Add(std::string("QwenProducts/") + name + "/tokens:" + std::to_string(tokens), Products,
          kQwenLayer, format, tokens);
    }
  }
  Add("DecodeAttention/head:64/context:512", Attentions, AttentionCase{9, 3, 64, 512});
  Add("DecodeAttention/head:64/context:4096", Attentions, AttentionCase{9, 3, 64, 4096});
  Add("DecodeAttention/head:128/context:4096", Attentions, AttentionCase{16, 8, 128, 4096});
  Add("DecodeAttention/head:64/cached", Attentions,
      AttentionCase{9, 3, 64, 4096, 1, 1, KvType::kF16, true});
  Add("DecodeAttention/head:128/cached", Attentions,
      AttentionCase{16, 8, 128, 4096, 1, 1, KvType::kF16, true});
  Add("DecodeAttention/one_kv_head/context:4096", Attentions, AttentionCase{4, 1, 128, 4096});
  Add("PrefillAttention/head:64/context:512", Attentions, AttentionCase{9, 3, 64, 512, 512});
  Add("PrefillAttention/head:64/context:4096", Attentions, AttentionCase{9, 3, 64, 4096, 512});
  Add("PrefillAttention/head:128/context:4096", Attentions, AttentionCase{16, 8, 128, 4096, 256});
  for (const KvType type : {KvType::kF16, KvType::kFp8, KvType::kInt8, KvType::kInt4}) {
    const std::string name = KvFormatName({type, type});
    Add("DecodeKvType/" + name + "/context:8000", Attentions,
        AttentionCase{9, 3, 64, 8000, 1, 1, type});
    Add("AppendKvType/" + name + "/tokens:512", Appends,
        AttentionCase{9, 3, 64, 512, 512, 1, type});
    Add("PrefillKvType/" + name + "/context:512", Attentions,
        AttentionCase{9, 3, 64, 512, 512, 1, type});
    Add("PrefillKvType/" + name + "/context:4096", Attentions,
        AttentionCase{9, 3, 64, 4096, 512, 1, type});
  }
  Add("SharedAttention/head:64/sequences:32", Attentions, AttentionCase{9, 3, 64, 4096, 1, 32});
  // The sizes of Jamba, Granite-4.0-H-350M and Qwen3-Next.
  for (const int64_t tokens : {1, 512}) {
    const std::string suffix = "/tokens:" + std::to_string(tokens);
    Add("Scan/Mamba1" + suffix, SelectiveScans, 8192, 1, 16, tokens);
    Add("Scan/Mamba2" + suffix, SelectiveScans, 48, 32, 128, tokens);
    Add("Scan/DeltaRule" + suffix, DeltaRules, 32, 128, tokens);
  }
}

// Returns whether it is one of ours, with a good value.
bool TakeFlag(const std::string& flag) {
  const std::string value = flag.substr(flag.find('=') + 1);
  if (flag.starts_with("--threads=")) {
    threads = static_cast<int32_t>(std::strtol(value.c_str(), nullptr, 10));
    return threads > 0;
  }
  if (!flag.starts_with("--instruction-set=")) return false;
  UseTarget(value);
  return TargetName() == value;
}

}  // namespace
}  // namespace kvkeep::kernels

int main(int argc, char** argv) {
  namespace kernels = kvkeep::kernels;
  benchmark::Initialize(&argc, argv);
  argc = static_cast<int>(std::remove_if(argv + 1, argv + argc, kernels::TakeFlag) - argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  benchmark::AddCustomContext("instruction_set", std::string(kernels::TargetName()));
  benchmark::AddCustomContext("threads", std::to_string(kernels::threads));
  kernels::AddBenchmarks();
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
