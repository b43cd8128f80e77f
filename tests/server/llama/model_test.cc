#include "server/llama/model.h"

#include <gguf.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <fstream>

#include "server/llama/model_file.h"
#include "server/llama/scratch_sequence.h"
#include "server/llama/test_models.h"

namespace kvkeep {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using enum AttentionSpan::Kind;

ModelInfo InfoOf(const fs::path& path, const ExecutorOptions& options = kRoomyOptions) {
  const auto model = Must(Model::Load(path));
  return Must(model->CreateExecutor(options))->info();
}

std::vector<AttentionSpan> SpansOf(const std::string& name) {
  const ModelInfo info = InfoOf(ModelPath(name));
  std::vector<AttentionSpan> spans;
  for (const LayerPlacement& layer : info.layout.layers()) spans.push_back(layer.shape.span);
  return spans;
}

void FlipByteNearEnd(const fs::path& path) {
  std::fstream file(path, std::ios::binary | std::ios::in | std::ios::out);
  const auto byte = static_cast<char>(file.seekg(-1024, std::ios::end).get() ^ 1);
  file.seekp(-1024, std::ios::end).put(byte);
}

TEST(LoadTest, RefusesModelsWithNoCausalKvCacheByName) {
  EXPECT_THAT(ErrorOf(Model::Load(ModelPath("dream"))), HasSubstr("it is a diffusion model"));
  EXPECT_THAT(ErrorOf(Model::Load(ModelPath("non-causal"))), HasSubstr("non-causal"));
  EXPECT_THAT(ErrorOf(Model::Load(ModelPath("embedding"))),
              AllOf(HasSubstr("qwen3"), HasSubstr("embedding model")));
}

TEST(LoadTest, RefusesAGraphThatReadsItsCacheWithoutFlashAttention) {
  EXPECT_THAT(ErrorOf(Model::Load(ModelPath("grok"))),
              AllOf(HasSubstr("grok"), HasSubstr("uses the KV cache outside flash attention")));
}

TEST(LoadTest, SaysWhyAFileCannotBeLoadedAndPrintsNothing) {
  const fs::path folder = ScratchFolder();
  std::ofstream(folder / "text.gguf") << "This is not a model.\n";
  fs::copy_file(ModelPath("llama-split-00001-of-00002"), folder / "a-00001-of-00002.gguf");
  testing::internal::CaptureStderr();
  EXPECT_THAT(ErrorOf(Model::Load(folder / "absent.gguf")),
              AllOf(HasSubstr("absent.gguf"), HasSubstr("No such file")));
  EXPECT_THAT(ErrorOf(Model::Load(folder)), HasSubstr("not a file"));
  EXPECT_THAT(ErrorOf(Model::Load(folder / "text.gguf")), HasSubstr("expected 'GGUF'"));
  EXPECT_THAT(ErrorOf(Model::Load(folder / "a-00001-of-00002.gguf")),
              HasSubstr("a-00002-of-00002.gguf"));
  EXPECT_THAT(ErrorOf(Model::Load(ModelPath("llama-split-00002-of-00002"))),
              HasSubstr("first split"));
  EXPECT_EQ(InfoOf(ModelPath("llama")).max_model_len, 8192);
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
}

TEST(LoadTest, RefusesAFileThatIsCutShortAnywhere) {
  const fs::path path = ScratchFolder() / "cut.gguf";
  fs::copy_file(ModelPath("llama"), path);
  fs::resize_file(path, fs::file_size(path) - 100);
  EXPECT_THAT(ErrorOf(Model::Load(path)), HasSubstr("incomplete"));
  while (fs::file_size(path) > 0) {
    fs::resize_file(path, fs::file_size(path) * 2 / 3);
    EXPECT_THAT(ErrorOf(Model::Load(path)), HasSubstr("cannot load")) << fs::file_size(path);
  }
}

TEST(LoadTest, TurnsAFailedAssertionOfLlamaCppIntoAnError) {
  EXPECT_THAT(ErrorOf(Model::Load(WithValue("llama", "llama.expert_count", 1'000'000))),
              HasSubstr("GGML_ASSERT"));
  EXPECT_EQ(ErrorOf(Model::Load(WithValue("llama", "llama.expert_count", 0))), "no error");
}

TEST(LoadTest, RefusesSettingsOnWhichGgmlWouldAbort) {
  const fs::path negative_epsilon = Edited("llama", [](gguf_context* gguf, ggml_context*) {
    gguf_set_val_f32(gguf, "llama.attention.layer_norm_rms_epsilon", -1);
  });
  EXPECT_THAT(ErrorOf(Model::Load(negative_epsilon)), HasSubstr("(RMS_NORM) has impossible"));
  for (const uint32_t rotated : {15, 34}) {
    EXPECT_THAT(ErrorOf(Model::Load(WithValue("gemma2", "gemma2.rope.dimension_count", rotated))),
                HasSubstr("(ROPE) has impossible"));
  }
  EXPECT_EQ(ErrorOf(Model::Load(WithValue("gemma2", "gemma2.rope.dimension_count", 16))),
            "no error");
}

TEST(LoadTest, ReadsEachLayersSpanFromItsMask) {
  const AttentionSpan full;
  const AttentionSpan window{kSliding, 24};
  const AttentionSpan chunks{kChunked, 8192};
  EXPECT_THAT(SpansOf("llama"), ElementsAre(full, full));
  EXPECT_THAT(SpansOf("gpt-oss"), ElementsAre(window, full));
  EXPECT_THAT(SpansOf("gemma3"), ElementsAre(window, window, window, window, window, full));
  EXPECT_THAT(SpansOf("llama4"), ElementsAre(chunks, chunks, chunks, full));
}

TEST(LoadTest, FindsAWindowOfAnyLength) {
  for (const int32_t window : {3, 4, 5, 131, 132, 256, 4096, 8191}) {
    const ModelInfo info = InfoOf(WithValue("gemma2", "gemma2.attention.sliding_window", window));
    EXPECT_EQ(info.layout.layers()[0].shape.span, (AttentionSpan{kSliding, window})) << window;
  }
}

TEST(LoadTest, LatentAttentionStoresOnlyKeys) {
  EXPECT_EQ(InfoOf(ModelPath("deepseek2")).layout.layers()[0].shape.bytes_per_token(), 2 * 80);
}

TEST(LoadTest, CapsTheContextAtWhatTheCacheHolds) {
  EXPECT_EQ(InfoOf(ModelPath("llama"), {.kv_cache_bytes = int64_t{2048} * 512}).max_model_len,
            2048);
}

TEST(LoadTest, ReportsWorkingMemoryThatGrowsWithTheStep) {
  const auto model = Must(Model::Load(ModelPath("llama")));
  const auto working_bytes = [&](int32_t step_tokens) {
    Must(model->CreateExecutor({.max_step_tokens = step_tokens, .kv_cache_bytes = 1 << 20}));
    return model->working_bytes();
  };
  const int64_t row_of_logits = model->vocabulary().size() * int64_t{sizeof(float)};
  EXPECT_GT(working_bytes(1024) - working_bytes(256), 768 * row_of_logits);
}

TEST(LoadTest, RefusesImpossibleOptions) {
  const auto model = Must(Model::Load(ModelPath("llama")));
  const auto with = [&](int32_t ExecutorOptions::* option, int32_t value) {
    ExecutorOptions options = kRoomyOptions;
    options.*option = value;
    return ErrorOf(model->CreateExecutor(options));
  };
  EXPECT_THAT(with(&ExecutorOptions::max_model_len, 8193), HasSubstr("trained for 8192"));
  EXPECT_THAT(with(&ExecutorOptions::threads, 0), HasSubstr("threads"));
  EXPECT_THAT(with(&ExecutorOptions::block_tokens, 17), HasSubstr("block size"));
  EXPECT_THAT(with(&ExecutorOptions::max_step_sequences, 257), HasSubstr("from 1 to 256"));
  EXPECT_THAT(ErrorOf(model->CreateExecutor({.kv_cache_bytes = 8191})), HasSubstr("too small"));
  EXPECT_EQ(with(&ExecutorOptions::max_step_sequences, 256), "no error");
  EXPECT_EQ(with(&ExecutorOptions::max_step_sequences, 1), "no error");
  EXPECT_EQ(with(&ExecutorOptions::max_step_tokens, 1), "no error");
  EXPECT_EQ(with(&ExecutorOptions::max_model_len, 1), "no error");
}

TEST(LoadTest, FailsAStepThatLlamaCppCannotRunAndThenGoesOn) {
  const auto model = Must(Model::Load(ModelPath("gpt2")));
  const auto executor = Must(model->CreateExecutor(kRoomyOptions));
  const std::vector<Logits> before = RunInChunks(*executor, SomeTokens(1024, 1), 512);
  EXPECT_THROW(RunInChunks(*executor, SomeTokens(1025, 1), 512), std::runtime_error);
  EXPECT_THROW(RunInChunks(*executor, SomeTokens(513, 1), 513), std::runtime_error);
  EXPECT_THROW(RunInChunks(*executor, std::vector{model->vocabulary().size()}, 1),
               std::runtime_error);
  EXPECT_EQ(RunInChunks(*executor, SomeTokens(1024, 1), 512), before);
}

TEST(LoadTest, ASplitModelComputesWhatTheWholeOneDoes) {
  const auto logits_of = [](const std::string& name) {
    const auto model = Must(Model::Load(ModelPath(name)));
    return RunInChunks(*Must(model->CreateExecutor(kRoomyOptions)), SomeTokens(20, 1), 20);
  };
  EXPECT_EQ(logits_of("llama-split-00001-of-00002"), logits_of("llama"));
}

TEST(LoadTest, IdentityFollowsTheContentOfEveryPartAndNotThePath) {
  const fs::path folder = ScratchFolder();
  const fs::path first = folder / "copy-00001-of-00002.gguf";
  const fs::path second = folder / "copy-00002-of-00002.gguf";
  fs::copy_file(ModelPath("llama-split-00001-of-00002"), first);
  fs::copy_file(ModelPath("llama-split-00002-of-00002"), second);
  const std::string original = InfoOf(ModelPath("llama-split-00001-of-00002")).identity;
  EXPECT_EQ(InfoOf(first).identity, original);
  FlipByteNearEnd(second);
  EXPECT_NE(InfoOf(first).identity, original);
}

TEST(LoadTest, RefusesAModelThatIsLargerThanMemoryBeforeReadingIt) {
  const fs::path first = ModelPath("llama-split-00001-of-00002");
  const auto bytes = static_cast<int64_t>(fs::file_size(first) +
                                          fs::file_size(ModelPath("llama-split-00002-of-00002")));
  EXPECT_THAT(ErrorOf(Model::Load(first, bytes - 1)), HasSubstr("of memory that this process"));
  EXPECT_EQ(ErrorOf(Model::Load(first, bytes)), "no error");
}

TEST(LoadTest, AWholeModelMayBeNamedLikeAPart) {
  const fs::path path = ScratchFolder() / "merged-00001-of-00002.gguf";
  fs::copy_file(ModelPath("llama"), path);
  EXPECT_EQ(InfoOf(path).identity, InfoOf(ModelPath("llama")).identity);
}

// Tied embeddings, a type with no packed copy, RoPE factors, and two parts.
TEST(ModelFilesTest, WhatBecomesOfThemAfterLoadingChangesNothing) {
  for (const std::vector<std::string>& parts :
       {std::vector<std::string>{"llama-q8_0"},
        {"qwen3moe-q4_1"},
        {"phi3"},
        {"llama-split-00001-of-00002", "llama-split-00002-of-00002"}}) {
    const fs::path folder = ScratchFolder();
    for (const std::string& part : parts) fs::copy(ModelPath(part), folder);
    const auto model = Must(Model::Load(folder / ModelPath(parts[0]).filename()));
    const auto original = Must(Model::Load(ModelPath(parts[0])));
    const auto expected = Must(original->CreateExecutor(kRoomyOptions));
    for (const bool cut_short : {false, true}) {
      for (const fs::path& file : fs::directory_iterator(folder)) {
        const std::string junk(cut_short ? 0 : fs::file_size(file), '\x11');
        std::ofstream(file) << junk;
      }
      const auto executor = Must(model->CreateExecutor(kRoomyOptions));
      EXPECT_EQ(executor->info().identity, expected->info().identity);
      EXPECT_EQ(RunInChunks(*executor, SomeTokens(20, 1), 10),
                RunInChunks(*expected, SomeTokens(20, 1), 10));
    }
  }
}

TEST(ModelFilesTest, AChangeToAnyPartIsNoticedButNotALinkThatMoves) {
  const fs::path folder = ScratchFolder();
  const fs::path second = folder / "a-00002-of-00002.gguf";
  fs::copy_file(ModelPath("llama-split-00001-of-00002"), folder / "a-00001-of-00002.gguf");
  fs::copy_file(ModelPath("llama-split-00002-of-00002"), folder / "blob");
  fs::create_symlink("blob", second);
  const ModelFiles files(folder / "a-00001-of-00002.gguf");
  fs::remove(second);
  fs::create_symlink(ModelPath("phi3"), second);
  EXPECT_EQ(ErrorOf(OpenModel(files)), "no error");
  EXPECT_EQ(ErrorOf(files.CheckUnchanged()), "no error");
  std::ofstream(folder / "blob", std::ios::app) << "more";
  EXPECT_THAT(ErrorOf(files.CheckUnchanged()), HasSubstr("blob changed while it was being loaded"));
}

// Experts, ggml's own products, latent attention, ALiBi and quantised weights all meet the NaN.
TEST(ModelOverflowTest, FailsOneSequenceOfAStepAndLeavesTheOthersBits) {
  constexpr Token kBroken = 7;
  for (const auto& [name, type] : {std::pair{"llama", KvType::kF16},
                                   {"llama", KvType::kFp8},
                                   {"llama-k-quants", KvType::kInt8},
                                   {"deepseek2", KvType::kInt4},
                                   {"qwen3moe-q4_1", KvType::kF16},
                                   {"gpt-oss", KvType::kF16},
                                   {"bloom", KvType::kF16}}) {
    SCOPED_TRACE(name);
    const auto model = Must(Model::Load(WithNanEmbedding(name, kBroken)));
    const auto executor = Must(model->CreateExecutor(
        {.threads = 2, .kv_cache_bytes = 1 << 20, .kv_formats = {{type, type}}}));
    std::vector<Token> tokens = SomeTokens(24, 1);
    const Logits alone = RunInChunks(*executor, tokens, 24).front();
    const ScratchSequence sound(executor->info().layout, tokens);
    tokens[20] = kBroken;
    const ScratchSequence broken(executor->info().layout, tokens);

    Must(executor->Execute(std::array{broken.Chunk(0, 18)}));
    EXPECT_TRUE(executor->SequenceStatus(0));
    const auto logits =
        Must(executor->Execute(std::array{broken.Chunk(18, 24), sound.Chunk(0, 24)}));
    EXPECT_THAT(ErrorOf(executor->SequenceStatus(0)), HasSubstr("at position 20 overflow"));
    EXPECT_TRUE(executor->SequenceStatus(1));
    EXPECT_TRUE(std::ranges::equal(logits[1], alone));
    EXPECT_EQ(RunInChunks(*executor, SomeTokens(24, 1), 24).front(), alone);
    EXPECT_TRUE(executor->SequenceStatus(0));
  }
}

TEST(LoadTest, RefusesWeightsThatAreNotNumbers) {
  const auto model = Must(Model::Load(Edited("qwen2", [](gguf_context*, ggml_context* tensors) {
    *ggml_get_data_f32(ggml_get_tensor(tensors, "output.weight")) = std::nanf("");
  })));
  EXPECT_THAT(ErrorOf(model->CreateExecutor(kRoomyOptions)), HasSubstr("not finite"));
}

}  // namespace
}  // namespace kvkeep
