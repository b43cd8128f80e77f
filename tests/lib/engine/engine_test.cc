// The engine's contract with its caller: refusals and endings.
#include "kvkeep/engine.h"

#include <gmock/gmock.h>

#include <optional>

#include "support/fake_engine.h"
#include "support/prompts.h"

namespace kvkeep {
namespace {

using testing::AllOf;
using testing::HasSubstr;

Error Refusal(FakeEngine& fake, std::vector<Token> prompt, int32_t max_tokens = 1) {
  auto decoder = std::make_unique<GreedyDecoder>(std::make_shared<Reply>());
  const Result<RequestId> id = fake.engine().Submit(
      {.prompt = std::move(prompt), .max_tokens = max_tokens, .decoder = std::move(decoder)});
  return id ? Error{ErrorCode::kInternal, "accepted"} : id.error();
}

class FixedDecoder final : public Decoder {
 public:
  FixedDecoder(Choice choice, std::optional<FinishReason>& reason)
      : choice_(choice), reason_(reason) {}

  Choice Next(std::span<const float> /*logits*/) override { return choice_; }
  void Finish(const Outcome& outcome) override { reason_ = outcome.reason; }

 private:
  Choice choice_;
  std::optional<FinishReason>& reason_;
};

std::optional<FinishReason> ReasonAfter(Decoder::Choice choice) {
  std::optional<FinishReason> reason;
  FakeEngine fake({.kv_cache_bytes = BytesFor(64)});
  EXPECT_TRUE(fake.engine().Submit(
      {.prompt = Prompt(1, 8), .decoder = std::make_unique<FixedDecoder>(choice, reason)}));
  fake.RunAll();
  return reason;
}

TEST(Engine, CapsTheContextAtThePool) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(2048)});
  EXPECT_EQ(fake.engine().max_model_len(), 2048);
  const Error error = Refusal(fake, Prompt(1, 3000));
  EXPECT_EQ(error.code, ErrorCode::kContextLengthExceeded);
  EXPECT_THAT(error.message,
              AllOf(HasSubstr("maximum context length"), HasSubstr("2048"), HasSubstr("3000")));
  EXPECT_EQ(Refusal(fake, Prompt(1, 2048)).code, ErrorCode::kContextLengthExceeded);
  EXPECT_EQ(fake.Ask(Prompt(1, 2047), 1).reason, FinishReason::kLength);
}

TEST(Engine, NamesTheFieldOfABadRequest) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(64)});
  EXPECT_EQ(Refusal(fake, {}).field, "prompt");
  EXPECT_THAT(Refusal(fake, {1, FakeExecutor::kVocabSize}).message, HasSubstr("prompt[1]"));
  EXPECT_THAT(Refusal(fake, {-1}).message, HasSubstr("prompt[0]"));
  EXPECT_EQ(Refusal(fake, {1}, 0).field, "max_tokens");
  EXPECT_EQ(fake.engine().Submit({.prompt = {1}}).error().field, "decoder");
}

TEST(Engine, RefusesOptionsThatCannotWork) {
  FakeExecutor executor;
  EXPECT_THAT(Engine::Create(executor, {.kv_cache_bytes = 100}).error().message,
              HasSubstr("too small"));
  EXPECT_EQ(
      Engine::Create(executor, {.kv_cache_bytes = BytesFor(64), .max_num_seqs = 0}).error().field,
      "max_num_seqs");
}

TEST(Engine, RequestsCannotPileUpDuringAStep) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(64), .admission = {.max_waiting_requests = 0}});
  for (int i = 0; i < 4096; ++i) fake.Submit({1}, 1);
  EXPECT_EQ(Refusal(fake, {1}).code, ErrorCode::kOverloaded);
  fake.RunAll();
  EXPECT_EQ(fake.Ask(Prompt(3, 8)).completion_tokens, 4);
}

TEST(Engine, TheDecoderEndsARequest) {
  EXPECT_EQ(ReasonAfter({.token = 1, .stop = true}), FinishReason::kStop);
  EXPECT_EQ(ReasonAfter({.token = 1}), FinishReason::kLength);
  EXPECT_EQ(ReasonAfter({.token = FakeExecutor::kVocabSize}), FinishReason::kFailed);
}

TEST(Engine, AFailedStepCachesNothingAndSparesOtherRequests) {
  FakeEngine fake({.kv_cache_bytes = BytesFor(256), .max_num_seqs = 1});
  const auto failed = fake.Submit(Prompt(1, 100), 4);
  fake.executor().FailNextStep();
  EXPECT_EQ(fake.Ask(Prompt(1, 100)).cached_tokens, 0);
  EXPECT_EQ(failed->outcome->reason, FinishReason::kFailed);
  EXPECT_EQ(failed->outcome->error, "planned failure");
  EXPECT_EQ(fake.Ask(Prompt(1, 100)).cached_tokens, 96);
}

TEST(Engine, DestructionCancelsWhatIsLeft) {
  std::vector<std::shared_ptr<Reply>> replies;
  {
    FakeEngine fake({.kv_cache_bytes = BytesFor(256)});
    replies.push_back(fake.Submit(Prompt(1, 8), 100));
    fake.Step();
    replies.push_back(fake.Submit(Prompt(2, 8), 100));
  }
  for (const auto& reply : replies) EXPECT_EQ(reply->outcome->reason, FinishReason::kCancelled);
}

}  // namespace
}  // namespace kvkeep
