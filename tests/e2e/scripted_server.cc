// scripted_server MODEL TEMPLATE CONTEXT LOG: the real routes and engine, on a model that says what
// it is told to. Each line of standard input is the token ids of one reply. MODEL gives only its
// vocabulary.
#include <iostream>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "lib/base/files.h"
#include "server/api/routes.h"
#include "server/generation/response_store.h"
#include "server/http/http_server.h"
#include "server/llama/model.h"
#include "server/monitor/request_log.h"
#include "server/monitor/request_metrics.h"
#include "support/fake_executor.h"

namespace kvkeep {
namespace {

class ScriptedExecutor final : public Executor {
 public:
  ScriptedExecutor(int32_t vocab_size, int32_t max_model_len)
      : info_{.layout = FakeLayout(),
              .vocab_size = vocab_size,
              .max_model_len = max_model_len,
              .max_step_tokens = 512,
              .max_step_sequences = 1} {}

  const ModelInfo& info() const override { return info_; }

  Result<std::vector<std::span<const float>>> Execute(std::span<const StepSequence> step) override {
    const StepSequence& sequence = step.front();
    if (!sequence.wants_logits) return {};
    const int64_t length = sequence.first_position + std::ssize(sequence.tokens);
    if (sequence.tokens.size() > 1 || length != last_length_ + 1 || reply_.eof()) {
      std::string line;
      std::getline(std::cin, line);
      reply_ = std::istringstream(line);
    }
    last_length_ = length;
    Token token = 0;
    if (!(reply_ >> token)) return Fail(ErrorCode::kInternal, "the script is empty");
    logits_.assign(info_.vocab_size, 0);
    logits_.at(token) = 1000;
    return std::vector<std::span<const float>>(1, logits_);
  }

 private:
  const ModelInfo info_;
  std::istringstream reply_;
  int64_t last_length_ = -1;
  std::vector<float> logits_;
};

void ServeScript(const char* model_file, const char* template_file, int32_t max_model_len,
                 const char* log_file) {
  const std::unique_ptr<Model> model = Model::Load(model_file).value();
  const Vocabulary& vocabulary = model->vocabulary();
  ScriptedExecutor executor(vocabulary.size(), max_model_len);
  const auto engine = Engine::Create(executor, {.kv_cache_bytes = 16 << 20}).value();
  const PromptBuilder prompts(vocabulary, engine->max_model_len(),
                              {.template_source = ReadSmallFile(template_file, 1 << 20).value()});
  const Tenants tenants = Tenants::Load("", "").value();
  RequestMetrics metrics(tenants, engine->max_model_len());
  ResponseStore responses(16 << 20, {}, std::bind_front(&Engine::ErasureEpoch, engine.get()));
  const auto log = RequestLog::Open(log_file, /*has_store=*/false).value();
  ServedModel served{"test", vocabulary, prompts, *engine, tenants, metrics};
  served.response_store = &responses;
  served.log = log.get();
  const auto server = HttpServer::Bind("127.0.0.1", 0, {}).value();
  server->Serve(MakeService(served));
  const std::jthread engine_thread([&](const std::stop_token& stop) { engine->Run(stop); });
  std::cerr << "Serving at " + server->url() + "\n";
  server->Run();
}

}  // namespace
}  // namespace kvkeep

// NOLINTNEXTLINE(bugprone-exception-escape): a failure to start should end it, with the message.
int main(int argc, char** argv) {
  if (argc != 5) return 2;
  kvkeep::ServeScript(argv[1], argv[2], std::stoi(argv[3]), argv[4]);
}
