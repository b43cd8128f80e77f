#include <ggml-cpp.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <span>
#include <vector>

#include "server/llama/ggml_operations.h"
#include "server/llama/runtime.h"
#include "server/llama/scratch_sequence.h"
#include "server/llama/test_models.h"

namespace kvkeep {
namespace {

// One thread computes a node whole, and three cut it into slices.
TEST(GgmlOperationsTest, SlicesGiveTheBitsOfTheWholeNode) {
  ASSERT_TRUE(InitializeLlama());
  const ggml_context_ptr owner(ggml_init({.mem_size = size_t{32} << 20}));
  ggml_context* context = owner.get();
  int32_t seed = 0;
  const auto floats = [&](int64_t columns, int64_t rows, int64_t tokens) {
    ggml_tensor* tensor = ggml_new_tensor_3d(context, GGML_TYPE_F32, columns, rows, tokens);
    for (float& value : std::span(static_cast<float*>(tensor->data), ggml_nelements(tensor))) {
      value = std::sin(static_cast<float>(++seed));
    }
    return tensor;
  };
  const auto ids = [&](int64_t columns, int64_t rows) {
    ggml_tensor* tensor = ggml_new_tensor_2d(context, GGML_TYPE_I32, columns, rows);
    for (int32_t& id : std::span(static_cast<int32_t*>(tensor->data), columns * rows)) {
      id = ++seed * 3 % 7;
    }
    return tensor;
  };
  ggml_tensor* x = floats(128, 7, 62);
  int sections[GGML_MROPE_SECTIONS] = {11, 11, 10, 0};
  const std::vector nodes = {
      ggml_gelu(context, x),
      ggml_norm(context, x, 1e-5F),
      ggml_soft_max(context, x),
      ggml_argsort(context, x, GGML_SORT_ORDER_DESC),
      ggml_swiglu_oai(context, x, floats(128, 7, 62), 1.7F, 7),
      ggml_mul(context, x, floats(1, 7, 62)),
      ggml_div(context, x, floats(128, 1, 1)),
      ggml_sub(context, x, floats(128, 1, 31)),  // It repeats, so it cannot be cut.
      ggml_repeat(context, floats(128, 1, 62), x),
      ggml_concat(context, x, floats(5, 7, 62), 0),
      ggml_concat(context, x, x, 2),
      ggml_cont(context, ggml_permute(context, x, 0, 2, 1, 3)),
      ggml_cont_2d(context, ggml_permute(context, x, 0, 2, 1, 3), int64_t{128} * 7, 62),
      ggml_get_rows(context, floats(128, 7, 1), ids(500, 1)),
      ggml_get_rows(context, x, ids(6, 62)),
      ggml_add_id(context, x, floats(128, 7, 1), ids(7, 62)),
      ggml_rope_multi(context, x, ids(int64_t{4} * 62, 1), nullptr, 64, sections,
                      GGML_ROPE_TYPE_IMROPE, 0, 1e4F, 1, 0, 1, 0, 0)};
  kernels::Team one(1);
  kernels::Team three(3);
  for (ggml_tensor* node : nodes) {
    node->flags |= GGML_TENSOR_FLAG_COMPUTE;
    std::vector<float> whole(ggml_nelements(node), NAN);  // What is not written equals nothing.
    std::vector<float> sliced = whole;
    OnGgml(node)(whole.data(), one);
    OnGgml(node)(sliced.data(), three);
    EXPECT_TRUE(whole == sliced) << ggml_op_desc(node);
  }
}

// More shapes than are kept, so some programs are used again and some are made again.
TEST(StepProgramTest, AShapeGivesTheSameLogitsWheneverItComesBack) {
  for (const char* name : {"llama", "gpt2"}) {  // The second's programs are never reusable.
    const auto executor = Must(SharedModel(name).CreateExecutor(kRoomyOptions));
    const std::vector<Token> tokens = SomeTokens(70, 1);
    const std::vector<Logits> expected = RunInChunks(*executor, tokens, 1);
    for (int32_t round = 0; round < 2 * 70; ++round) {
      const int32_t size = round < 70 ? round + 1 : 2 * 70 - round;
      ASSERT_EQ(RunInChunks(*executor, std::span(tokens).first(size), size).back(),
                expected[size - 1]);
    }
  }
}

TEST(StepProgramTest, RefusesATokenOutsideTheVocabularyInAStepOfAKnownShape) {
  const auto executor = Must(SharedModel("llama").CreateExecutor(kRoomyOptions));
  const auto run = [&](Token token) {
    const ScratchSequence sequence(executor->info().layout, {token});
    return ErrorOf(executor->Execute(std::array{sequence.Chunk(0, 1)}));
  };
  EXPECT_EQ(run(executor->info().vocab_size - 1), "no error");
  EXPECT_THAT(run(executor->info().vocab_size), testing::HasSubstr("invalid token"));
  EXPECT_THAT(run(-1), testing::HasSubstr("invalid token"));
}

}  // namespace
}  // namespace kvkeep
