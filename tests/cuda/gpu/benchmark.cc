// Times the kernels and swaps on Llama-3-8B's shape, and prints one line of JSON for each. run.py
// puts them beside their baselines.
//
// Usage: cuda_benchmark BATCH TOKENS LAYERS
#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <string>
#include <vector>

#include "check.h"
#include "gpu_tensor.h"
#include "test_pool.h"

namespace kvkeep::cuda {
namespace {

constexpr int64_t kHeads = 32;
constexpr int64_t kKvHeads = 8;
constexpr int64_t kDim = 128;

struct Size {
  int32_t batch;
  int32_t tokens;
  int32_t layers;
};

// `run` does a thing `count` times and waits. Prints the median time of one, after a warm-up.
void Report(const std::string& name, int64_t bytes, int32_t count,
            const std::function<void()>& run) {
  run();
  std::array<double, 7> times{};
  for (double& seconds : times) {
    const auto start = std::chrono::steady_clock::now();
    run();
    seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::sort(times);
  std::printf("{\"name\": \"%s\", \"bytes\": %ld, \"seconds\": %.6e}\n", name.c_str(), bytes,
              times[times.size() / 2] / count);
}

GpuTensor RandomTensor(int64_t rows, int64_t heads, uint32_t seed) {
  return {RandomFloats(rows * heads * kDim, 1, seed), ElementType::kFloat16, heads, kDim};
}

// Layers take turns, as in a model, so that none finds its pages in the L2 cache.
void TimeKernels(TestPool& pool, Size size, const std::string& type) {
  const auto each_layer = [&](const std::function<cudaError_t(const kernels::PagedLayer&)>& call) {
    return [&pool, size, call] {
      for (int32_t i = 0; i < size.layers; ++i) Require(call(pool.device().layer(i)));
      Require(cudaStreamSynchronize(pool.stream()));
    };
  };
  const auto append = [&](Step& step, const GpuTensor& rows) {
    return each_layer([&step, input = rows.input()](const kernels::PagedLayer& layer) {
      return step.Append(0, layer, input, input);
    });
  };
  const auto time_step = [&](const std::string& name,
                             const std::vector<kernels::PagedSequence>& sequences, int64_t rows) {
    const GpuTensor keys = RandomTensor(rows, kKvHeads, 1);
    const GpuTensor queries = RandomTensor(rows, kHeads, 2);
    const GpuTensor outputs = RandomTensor(rows, kHeads, 3);
    const std::unique_ptr<Step> step = pool.BeginStep(sequences);
    const int64_t token_bytes = 2 * kKvHeads * VectorBytes(pool.host_layer(0).format.keys, kDim);
    Report(name + " append " + type, rows * token_bytes, size.layers, append(*step, keys));
    Report(name + " " + type, std::ssize(sequences) * size.tokens * token_bytes, size.layers,
           each_layer([&](const kernels::PagedLayer& layer) {
             return step->Attend(0,
                                 {.layer = layer,
                                  .scale = 1 / std::sqrt(float{kDim}),
                                  .queries = queries.input(),
                                  .outputs = outputs.output()},
                                 {});
           }));
  };

  const GpuTensor context = RandomTensor(size.tokens, kKvHeads, 4);
  std::vector<std::vector<std::byte*>> tables(size.batch);
  std::vector<kernels::PagedSequence> decode;
  for (int32_t i = 0; i < size.batch; ++i) {
    tables[i] = pool.TakePages(size.tokens);
    append(*pool.BeginStep({{tables[i], 0, size.tokens, 0}}), context)();
    decode.push_back({tables[i], size.tokens - 1, 1, i});
  }
  time_step("decode", decode, size.batch);
  time_step("prefill", {{tables[0], 0, size.tokens, 0}}, size.tokens);
}

// Of one sequence's blocks. "Pinned" ends at the pinned buffer; a tier also copies to or from that.
void TimeMoves(TestPool& pool, Size size) {
  Arena& arena = pool.device().arena();
  std::vector<Arena::Slot> slots(size.tokens / pool.host_layer(0).block_tokens);
  for (int32_t i = 0; i < std::ssize(slots); ++i) slots[i] = {0, i};
  const auto require = [](bool done) { Require(done ? cudaSuccess : cudaErrorLaunchFailure); };
  // Reading a slot waits for all that came before, at the cost of one block more.
  const auto wait = [&] { require(arena.Read({slots.data(), 1}, [](auto) { return true; })); };
  const int64_t bytes = std::ssize(slots) * pool.block_bytes();

  Report("block copies", bytes, 1, [&] {
    for (size_t i = 0; i + 1 < slots.size(); i += 2) arena.Copy(slots[i], slots[i + 1]);
    wait();
  });
  std::vector<std::byte> tier(bytes);
  for (const bool pinned : {true, false}) {
    const std::string end = pinned ? "pinned" : "tier";
    Report("swap out " + end, bytes, 1, [&] {
      std::byte* next = tier.data();
      require(arena.Read(slots, [&](std::span<const std::byte> page) {
        if (!pinned) next = std::ranges::copy(page, next).out;
        return true;
      }));
    });
    Report("swap in " + end, bytes, 1, [&] {
      for (const Arena::Slot slot : slots) {
        require(arena.Write(slot, [&](std::span<std::byte> page) {
          if (!pinned) std::copy_n(&tier[slot.index * page.size()], page.size(), page.data());
          return true;
        }));
      }
      wait();
    });
  }
}

void Run(Size size) {
  for (const auto& [type, name] : {std::pair{KvType::kF16, "f16"},
                                   {KvType::kFp8, "fp8"},
                                   {KvType::kInt8, "int8"},
                                   {KvType::kInt4, "int4"}}) {
    TestPool pool({.kv_heads = kKvHeads,
                   .key_dim = kDim,
                   .format = {type, type},
                   .calibrated = type != KvType::kF16,
                   .layers = size.layers},
                  size.batch, size.tokens);
    TimeKernels(pool, size, name);
    if (type == KvType::kF16) TimeMoves(pool, size);
  }
}

}  // namespace
}  // namespace kvkeep::cuda

int main(int argc, char** argv) {
  const auto number = [&](int i) { return argc == 4 ? std::strtol(argv[i], nullptr, 10) : 0; };
  const kvkeep::cuda::Size size(number(1), number(2), number(3));
  if (size.batch < 1 || size.tokens < 32 || size.layers < 1) {
    std::fputs("Usage: cuda_benchmark BATCH TOKENS LAYERS, with at least 32 tokens\n", stderr);
    return 2;
  }
  if (kvkeep::cuda::SkipsForLackOfGpu()) return kvkeep::cuda::kSkipped;
  kvkeep::cuda::Run(size);
  return 0;
}
