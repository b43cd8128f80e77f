// The routes over an engine that the test steps by hand, with an executor that can be made to fail.
#include <gmock/gmock.h>

#include <thread>

#include "server/api/routes.h"
#include "server/http/http_server.h"
#include "server/http/raw_client.h"
#include "server/llama/model.h"
#include "server/monitor/request_metrics.h"
#include "support/fake_executor.h"

namespace kvkeep {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

class GenerationTest : public testing::Test {
 protected:
  GenerationTest() {
    server->Serve(MakeService(served));
    io_thread = std::jthread([this] { server->Run(); });
  }
  ~GenerationTest() override {
    server->Drain();
    io_thread.join();
    engine.reset();  // Its last calls reach the other members.
  }

  void StepOnceThereIsWork() {
    while (!engine->Step(Engine::Clock::now())) std::this_thread::yield();
  }

  std::unique_ptr<HttpServer> server =
      HttpServer::Bind("127.0.0.1", 0, {.heartbeat = std::chrono::milliseconds(5)}).value();
  std::unique_ptr<Model> model = Model::Load(KVKEEP_TEST_MODELS "/llama.gguf").value();
  FakeExecutor executor;
  std::unique_ptr<Engine> engine =
      Engine::Create(executor, {.kv_cache_bytes = 1 << 20, .max_num_batched_tokens = 2}).value();
  PromptBuilder prompts{model->vocabulary(), engine->max_model_len()};
  Tenants tenants = Tenants::Load("", "").value();
  RequestMetrics metrics{tenants, engine->max_model_len()};
  ServedModel served{"test",  model->vocabulary(),  prompts, *engine, tenants, metrics, nullptr,
                     nullptr, std::chrono::hours(1)};
  std::jthread io_thread;
};

TEST_F(GenerationTest, APrefillSendsCommentsAndTheFirstTokenSendsTheFirstChunk) {
  RawClient client(server->port());
  client.Send(Post("/v1/completions", R"({"prompt":[1,2,3,4],"stream":true})"));
  StepOnceThereIsWork();
  const std::string comments = ": keep-alive\n\n\r\ne\r\n: keep-alive";
  EXPECT_THAT(client.Read(comments), AllOf(HasSubstr(comments), Not(HasSubstr("choices"))));
  StepOnceThereIsWork();
  EXPECT_THAT(client.Read("choices"), HasSubstr("choices"));
}

TEST_F(GenerationTest, AFailedStepEndsAStreamWithAnError) {
  RawClient client(server->port());
  client.Send(Post("/v1/completions", R"({"prompt":[1],"stream":true})"));
  StepOnceThereIsWork();
  executor.FailNextStep();
  StepOnceThereIsWork();
  EXPECT_THAT(client.Read("[DONE]"),
              testing::ContainsRegex(R"(data: ."id".*data: ."error".*server_error.*DONE)"));
}

TEST_F(GenerationTest, AFailedPromptFailsItsBatchOnceAndCancelsTheRest) {
  RawClient client(server->port());
  client.Send(Post("/v1/completions", R"({"prompt":[[1],[2],[3],[4]]})"));
  while (engine->stats().requests_waiting < 4) std::this_thread::yield();
  executor.FailNextStep();
  StepOnceThereIsWork();
  EXPECT_THAT(client.Read("}}"), AllOf(HasSubstr("HTTP/1.1 500"), HasSubstr("The model failed")));
  EXPECT_FALSE(engine->Step(Engine::Clock::now()));
  EXPECT_THAT(client.Send("GET /health HTTP/1.1\r\n\r\n").Read("}"),
              testing::StartsWith("HTTP/1.1 200"));
}

}  // namespace
}  // namespace kvkeep
