#include "chat/chat_template.h"

#include <nlohmann/json.hpp>
#include <utility>

namespace kvkeep {
namespace {

using std::chrono::steady_clock;

// Python and Jinja2 load in a tenth of a second, but not from a cold network disk.
constexpr std::chrono::seconds kStartTimeout{60};

tl::unexpected<Error> TemplateFailure(ErrorCode code, const std::string& cause) {
  return Fail(code, "chat template: " + cause);
}

Result<Json> Checked(Result<Json> reply) {
  if (!reply) return TemplateFailure(reply.error().code, reply.error().message);
  if (!reply->contains("template_error")) return reply;
  return TemplateFailure(ErrorCode::kInvalidArgument, reply->value("template_error", ""));
}

}  // namespace

ChatTemplate::ChatTemplate(std::string source, std::string bos_text, std::string eos_text,
                           ChatTemplateLimits limits)
    : source_(std::move(source)),
      bos_text_(std::move(bos_text)),
      eos_text_(std::move(eos_text)),
      limits_(limits) {}

Status ChatTemplate::Start() {
  const std::lock_guard lock(mutex_);
  return EnsureWorker();
}

Result<std::string> ChatTemplate::Render(const Json& variables) {
  const std::lock_guard lock(mutex_);
  if (Status started = EnsureWorker(); !started) return Fail(started.error());
  Result<Json> reply = worker_->Call(variables, steady_clock::now() + limits_.timeout);
  if (!reply) worker_.reset();
  return Checked(std::move(reply)).map([](const Json& fields) { return fields.value("text", ""); });
}

Status ChatTemplate::EnsureWorker() {
  if (worker_ && !worker_->HasExited()) return {};
  worker_.reset();
  auto worker = PythonProcess::Start("chat_worker");
  if (!worker) return TemplateFailure(worker.error().code, worker.error().message);
  const Json setup = {{"source", source_},
                      {"bos_token", bos_text_},
                      {"eos_token", eos_text_},
                      {"timeout_ms", limits_.timeout.count()},
                      {"memory_bytes", limits_.memory_bytes},
                      {"max_output_bytes", limits_.max_output_bytes}};
  const Result<Json> ready = Checked((*worker)->Call(setup, steady_clock::now() + kStartTimeout));
  if (!ready) return Fail(ready.error());
  worker_ = std::move(*worker);
  return {};
}

}  // namespace kvkeep
