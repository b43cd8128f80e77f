// PagedCache with its pool on the emulated GPU.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstring>
#include <map>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "lib/cuda/check.h"
#include "lib/cuda/gpu_tensor.h"
#include "lib/paged/toy_model.h"
#include "lib/paged/toy_state.h"
#include "support/temp_dir.h"

namespace kvkeep::toy {
namespace {

using testing::HasSubstr;
using TokensByTier = std::map<std::string, int32_t>;

constexpr Location kGpu{Location::Kind::kCuda, 0};

class CudaCacheTest : public testing::Test {
 protected:
  CudaCacheTest() { options_.location = kGpu; }
  ~CudaCacheTest() override { EXPECT_EQ(cuda::failed_expectations, 0); }

  // The toy model, with its tensors on the GPU. Returns the outputs of the step's last row.
  std::vector<float> RunOnGpu(PagedStep& step) {
    std::vector<float> hidden = Embed(step);
    for (int32_t layer = 0; layer < 2; ++layer) {
      const cuda::GpuTensor input(hidden, ElementType::kFloat32, 2, kDim, stream_.get());
      const cuda::GpuTensor output(hidden, ElementType::kFloat32, 2, kDim, stream_.get());
      EXPECT_TRUE(step.Append(layer, input.input(), input.input()));
      EXPECT_TRUE(step.Attend(layer, input.input(), output.output()));
      hidden = output.Read();
    }
    return {hidden.end() - 2 * kDim, hidden.end()};
  }

  PagedStep Begin(PagedCache& cache, SequenceId id) {
    return cache.BeginStep(std::vector<StepPart>{{id}}, stream_.get()).value();
  }

  std::vector<float> ForwardOnGpu(PagedCache& cache, SequenceId id) {
    PagedStep step = Begin(cache, id);
    std::vector<float> outputs = RunOnGpu(step);
    EXPECT_TRUE(step.Commit());
    return outputs;
  }

  Answer AskGpu(PagedCache& cache, const std::vector<Token>& prompt) {
    Answer answer{cache.Allocate(prompt).value()};
    answer.outputs = ForwardOnGpu(cache, answer.allocation.id);
    EXPECT_TRUE(cache.Free(answer.allocation.id));
    return answer;
  }

  // The recurrent layers of a step of one sequence. The stream is left with writes to do.
  std::vector<uint64_t> ScanOnGpu(PagedStep& step) {
    std::vector<uint64_t> hashes;
    for (int32_t layer = 0; layer < kStateLayers; ++layer) {
      const LayerState state = step.MapState(layer).value().at(0);
      std::vector<std::byte> before;
      if (!state.before.empty()) before = cuda::Download(state.before, stream_.get());
      std::vector<std::byte> after(state.after.size());
      hashes.push_back(Scan(layer, step.parts()[0].tokens, {before, after}));
      EXPECT_EQ(cudaMemcpyAsync(state.after.data(), after.data(), after.size(),
                                cudaMemcpyHostToDevice, stream_.get()),
                cudaSuccess);
    }
    return hashes;
  }

  // Computes the rest of the sequence, and returns its states.
  std::vector<uint64_t> FinishOnGpu(PagedCache& cache, SequenceId id) {
    std::vector<uint64_t> hashes;
    while (cache.Length(id).value().computed_tokens < cache.Length(id).value().tokens) {
      PagedStep step = Begin(cache, id);
      if (!cache.layout().layers().empty()) RunOnGpu(step);
      hashes = ScanOnGpu(step);
      EXPECT_TRUE(step.Commit());
    }
    return hashes;
  }

  void AddDisk() {
    options_.tiers = {.disk_directory = folder_.path() / "blocks",
                      .disk_bytes = 16 << 20,
                      .state_directory = folder_.path() / "state",
                      .timeout = std::chrono::seconds(20)};
  }

  Error Refusal(const Layout& layout) const { return PagedCache::Create(layout, options_).error(); }

  TempDir folder_;
  PagedCacheOptions options_ = Options();
  cuda::Gpu gpu_{0};
  cuda::OwnedStream stream_ = gpu_.MakeStream();
};

TEST_F(CudaCacheTest, StoresTheBytesThatTheCpuDoes) {
  options_.kv_constants = ConstantsAround(0.2);
  PagedCacheOptions on_cpu = options_;
  on_cpu.location = {};
  for (const KvType type : {KvType::kF16, KvType::kFp8, KvType::kInt8, KvType::kInt4}) {
    const auto host = Open(on_cpu, {type, type});
    const auto gpu = Open(options_, {type, type});
    PagedStep host_step =
        host->BeginStep(std::vector<StepPart>{{host->Allocate(Count(70)).value().id}}).value();
    PagedStep gpu_step = Begin(*gpu, gpu->Allocate(Count(70)).value().id);
    // The second layer's keys differ a little, and then so do some of their codes.
    const float tolerance = type == KvType::kF16 ? 0.002 : 0.05;
    EXPECT_THAT(RunOnGpu(gpu_step),
                testing::Pointwise(testing::FloatNear(tolerance), RunLayers(host_step)));
    for (int32_t block = 0; block < 5; ++block) {
      const size_t bytes = gpu->layout().BlockBytes(0, block);
      const std::byte* expected = host_step.sequences()[0].page_tables[0][block];
      EXPECT_TRUE(cuda::Download({gpu_step.sequences()[0].page_tables[0][block], bytes}, nullptr) ==
                  std::vector(expected, expected + bytes));
    }
  }
}

TEST_F(CudaCacheTest, WhatOnesOwnStreamWroteComesBackFromDisk) {
  AddDisk();
  for (const int32_t cached_tokens : {0, 16}) {
    const auto cache = Open(options_);
    const Allocation allocation = cache->Allocate(Count(17)).value();
    ASSERT_EQ(allocation.cached_tokens, cached_tokens);
    PagedStep step = Begin(*cache, allocation.id);
    for (int32_t layer = 0; layer < 2; ++layer) {
      const std::span<std::byte> page = step.MapLayer(layer).value().at(0).at(0);
      if (cached_tokens == 0) {
        ASSERT_EQ(cudaMemsetAsync(page.data(), 7 + layer, page.size(), stream_.get()), cudaSuccess);
      } else {
        EXPECT_THAT(cuda::Download(page, stream_.get()), testing::Each(std::byte(7 + layer)));
      }
    }
    EXPECT_TRUE(step.Commit());
  }
}

TEST_F(CudaCacheTest, AHitOrAForkChangesNoBit) {
  const KvFormat format{KvType::kInt8, KvType::kInt4};
  const auto cache = Open(options_, format);
  const Answer cold = AskGpu(*cache, Count(100));
  const Answer hit = AskGpu(*cache, Count(100));
  EXPECT_EQ(hit.allocation.cached_tokens, 96);
  EXPECT_EQ(hit.outputs, cold.outputs);

  const SequenceId parent = cache->Allocate(Count(99)).value().id;
  ForwardOnGpu(*cache, parent);
  const SequenceId child = cache->Fork(parent).value();
  ASSERT_TRUE(cache->Extend(parent, Count(1, 7)) && cache->Extend(child, Count(1, 99)));
  EXPECT_NE(ForwardOnGpu(*cache, parent), cold.outputs);
  EXPECT_EQ(ForwardOnGpu(*cache, child), cold.outputs);
}

TEST_F(CudaCacheTest, WhatThePoolEvictsComesBackFromRam) {
  options_.kv_cache_bytes = 8 * kRowBytes;
  options_.tiers = {.ram_bytes = 1 << 20, .state_directory = folder_.path()};
  const auto cache = Open(options_);
  const Answer cold = AskGpu(*cache, Count(100));
  AskGpu(*cache, Count(128, 500));
  const Answer swapped = AskGpu(*cache, Count(100));
  EXPECT_EQ(swapped.allocation.restored_tokens, (TokensByTier{{"ram", 96}}));
  EXPECT_EQ(swapped.outputs, cold.outputs);
}

TEST_F(CudaCacheTest, AnOpenStepFollowsItsBlocksWhenTheyMove) {
  options_.kv_cache_bytes = 10 * kRowBytes;
  const auto cache = Open(options_);
  AskGpu(*cache, Count(112, 300));
  PagedStep step = Begin(*cache, cache->Allocate(Count(40)).value().id);  // The pool is now full.
  const std::vector<float> before = RunOnGpu(step);
  const std::span old_place(step.sequences()[0].page_tables[1].back(), kBlockAlignmentBytes);
  const std::vector<std::byte> block = cuda::Download(old_place, stream_.get());

  // In short steps, the full layer takes memory from the sliding one.
  const SequenceId other = cache->Allocate(Count(160, 1000)).value().id;
  for (int chunk = 0; chunk < 10; ++chunk) {
    PagedStep part = cache->BeginStep(std::vector<StepPart>{{other, 16}}, stream_.get()).value();
    RunOnGpu(part);
    ASSERT_TRUE(part.Commit());
  }
  const std::vector<std::byte> successor = cuda::Download(old_place, stream_.get());
  ASSERT_TRUE(successor != block);
  EXPECT_EQ(RunOnGpu(step), before);
  EXPECT_TRUE(cuda::Download(old_place, stream_.get()) == successor);
}

TEST_F(CudaCacheTest, RecurrentStateIsHitForkedAndRestored) {
  AddDisk();
  for (const bool with_attention : {true, false}) {
    for (const TokensByTier& restored : {TokensByTier{}, TokensByTier{{"disk", 16}}}) {
      const auto cache = PagedCache::Create(MakeStateLayout(with_attention), options_).value();
      const Allocation first = cache->Allocate(Count(20)).value();
      EXPECT_EQ(first.restored_tokens, restored);
      EXPECT_EQ(FinishOnGpu(*cache, first.id), ColdStates(Count(20)));
      const Allocation hit = cache->Allocate(Count(21)).value();
      EXPECT_EQ(hit.cached_tokens, 16);
      const SequenceId fork = cache->Fork(first.id).value();
      ASSERT_TRUE(cache->Extend(first.id, Count(1, 20)) && cache->Extend(fork, Count(1, 20)));
      for (const SequenceId id : {first.id, fork, hit.id}) {
        EXPECT_EQ(FinishOnGpu(*cache, id), ColdStates(Count(21)));
      }
    }
  }
}

TEST_F(CudaCacheTest, AStateThatMovesKeepsWhatWasWrittenAndIsFoundAgain) {
  options_.kv_cache_bytes = 12 * kStateBytes;
  const auto cache = PagedCache::Create(MakeStateLayout(true), options_).value();
  const SequenceId id = cache->Allocate(Count(5)).value().id;
  FinishOnGpu(*cache, id);
  ASSERT_TRUE(cache->Extend(id, Count(1, 5)));
  PagedStep step = Begin(*cache, id);
  RunOnGpu(step);
  ScanOnGpu(step);
  const auto places = [&] {
    return std::pair(step.MapState(0).value()[0].after.data(),
                     step.MapState(2).value()[0].after.data());
  };
  const auto first_places = places();

  // Another step's attention blocks push the states along.
  const SequenceId other = cache->Allocate(Count(336, 1000)).value().id;
  ASSERT_TRUE(cache->BeginStep(std::vector<StepPart>{{other, 336}}, stream_.get()));
  ASSERT_NE(places(), first_places);
  const std::vector<std::byte> moved =
      cuda::Download(step.MapState(0).value()[0].after, stream_.get());
  const uint64_t expected = ColdStates(Count(6))[0];
  EXPECT_EQ(std::memcmp(moved.data(), &expected, sizeof(expected)), 0);
  ASSERT_TRUE(step.Commit());
  ASSERT_TRUE(cache->Extend(id, Count(1, 6)));
  EXPECT_EQ(FinishOnGpu(*cache, id), ColdStates(Count(7)));
}

TEST_F(CudaCacheTest, DiskOutlivesTheCacheButIsNotTheCpus) {
  AddDisk();
  const Answer cold = AskGpu(*Open(options_), Count(100));
  PagedCacheOptions on_cpu = options_;
  on_cpu.location = {};
  EXPECT_EQ(Ask(*Open(on_cpu), Count(100)).allocation.cached_tokens, 0);

  const Answer restored = AskGpu(*Open(options_), Count(100));
  EXPECT_EQ(restored.allocation.restored_tokens, (TokensByTier{{"disk", 96}}));
  EXPECT_EQ(restored.outputs, cold.outputs);
}

TEST_F(CudaCacheTest, AFaultIsAnErrorAndReachesNoTier) {
  AddDisk();
  auto cache = Open(options_);
  PagedStep step = Begin(*cache, cache->Allocate(Count(100)).value().id);
  const std::vector<float> cold = RunOnGpu(step);
  cuda::emulator::SetBroken(true);
  EXPECT_EQ(step.Commit().error().message, "CUDA: unspecified launch failure");
  cache->Close();
  cuda::emulator::SetBroken(false);

  const Answer again = AskGpu(*Open(options_), Count(100));
  EXPECT_EQ(again.allocation.cached_tokens, 0);
  EXPECT_EQ(again.outputs, cold);
}

TEST_F(CudaCacheTest, ASequenceThatOverflowsIsLeftOutAndTheOtherIsCommitted) {
  constexpr int64_t kRow = 2 * kDim;
  // The last is in range, but not once a quantised layer has rotated a vector that is full of it.
  for (const auto& [type, element, count] : {std::tuple{KvType::kF16, NAN, 1},
                                             {KvType::kF16, 7e4F, 1},
                                             {KvType::kFp8, -INFINITY, 1},
                                             {KvType::kInt4, NAN, 1},
                                             {KvType::kInt8, 6e4F, kDim}}) {
    const auto cache = Open(options_, {type, type});
    const SequenceId sound = cache->Allocate(Count(20)).value().id;
    const SequenceId broken = cache->Allocate(Count(20, 500)).value().id;
    PagedStep step =
        cache->BeginStep(std::vector<StepPart>{{sound}, {broken}}, stream_.get()).value();
    std::vector<float> hidden = Embed(step);
    const cuda::GpuTensor keys(hidden, ElementType::kFloat32, 2, kDim, stream_.get());
    std::fill_n(&hidden[37 * kRow + kDim], count, element);
    const cuda::GpuTensor values(hidden, ElementType::kFloat32, 2, kDim, stream_.get());
    ASSERT_TRUE(step.Append(0, keys.input(), values.input()));
    ASSERT_TRUE(step.Append(1, keys.input(), keys.input()));
    const Status committed = step.Commit();
    ASSERT_FALSE(committed);
    EXPECT_THAT(committed.error().message, HasSubstr("part 1, the keys or values at position 17"));
    EXPECT_EQ(cache->Allocate(Count(20)).value().cached_tokens, 16);
    EXPECT_EQ(cache->Allocate(Count(20, 500)).value().cached_tokens, 0);
  }
}

TEST_F(CudaCacheTest, RefusesTheHostsMemoryPassedOffAsTheGpus) {
  const auto cache = Open(options_);
  PagedStep step = Begin(*cache, cache->Allocate(Count(1)).value().id);
  const std::vector<float> floats(2 * kDim);
  const InputTensor tensor{
      .data = floats.data(), .rows = 1, .heads = 2, .dim = kDim, .location = kGpu};
  EXPECT_THAT(step.Append(0, tensor, tensor).error().message, HasSubstr("keys are said to be on"));
  RunOnGpu(step);
  EXPECT_TRUE(step.Commit());
}

TEST_F(CudaCacheTest, MakesAContextOnlyOnTheGpuThatIsNamed) {
  AddDisk();
  options_.location.index = 1;
  options_.kv_constants = ConstantsAround(0.2);
  ASSERT_EQ(cudaSetDevice(1), cudaSuccess);
  const std::vector<float> zeros(size_t{40} * 2 * kDim);
  const cuda::GpuTensor inputs(zeros, ElementType::kFloat32, 2, kDim, nullptr);
  const cuda::GpuTensor outputs(zeros, ElementType::kFloat32, 2, kDim, nullptr);
  ASSERT_EQ(cudaSetDevice(0), cudaSuccess);

  const auto use_cache = [&](int32_t cached_tokens) {
    const auto cache = Open(options_, {KvType::kInt8, KvType::kInt8});
    const Allocation allocation = cache->Allocate(Count(cached_tokens + 40)).value();
    EXPECT_EQ(allocation.cached_tokens, cached_tokens);
    PagedStep step = cache->BeginStep(std::vector<StepPart>{{allocation.id}}).value();
    for (int32_t layer = 0; layer < 2; ++layer) {
      EXPECT_TRUE(step.Append(layer, inputs.input(), inputs.input()));
      EXPECT_TRUE(step.Attend(layer, inputs.input(), outputs.output()));
    }
    EXPECT_TRUE(step.Commit());
  };
  cuda::emulator::TakeUsedGpus();
  std::thread(use_cache, 0).join();  // A new thread has no context, as the tiers' have none.
  EXPECT_THAT(cuda::emulator::TakeUsedGpus(), testing::ElementsAre(1));

  use_cache(32);
  EXPECT_THAT(cuda::emulator::TakeUsedGpus(), testing::ElementsAre(1));
  int callers_gpu = -1;
  ASSERT_EQ(cudaGetDevice(&callers_gpu), cudaSuccess);
  EXPECT_EQ(callers_gpu, 0);
}

TEST_F(CudaCacheTest, SaysWhyItCannotOpen) {
  for (const int32_t dim : {40, 592}) {
    const Layout layout =
        Layout::Create({{.kv_heads = 1, .key_dim = dim, .value_dim = 32}}).value();
    EXPECT_THAT(Refusal(layout).message, HasSubstr("layer 0 has one of " + std::to_string(dim)));
  }
  const LayerShape wide{
      .kv_heads = 1, .key_dim = 576, .value_dim = 576, .format = {KvType::kInt8, KvType::kInt8}};
  EXPECT_THAT(Refusal(Layout::Create({wide}).value()).message, HasSubstr("shared memory"));
  options_.kv_cache_bytes = 2 * cuda::emulator::kDeviceBytes;
  EXPECT_THAT(Refusal(MakeLayout()).message, HasSubstr("on cuda:0: out of memory"));
  options_.location.index = 2;
  EXPECT_EQ(Refusal(MakeLayout()).message, "cannot use cuda:2: invalid device ordinal");
}

}  // namespace
}  // namespace kvkeep::toy
