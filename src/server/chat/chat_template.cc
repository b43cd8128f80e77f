#include "server/chat/chat_template.h"

#include <nlohmann/json.hpp>
#include <utility>

namespace kvkeep {
namespace {

using std::chrono::steady_clock;

// Python and Jinja2 load in a tenth of a second, but not from a cold network disk, and a worker
// gets only a part of a busy core.
constexpr std::chrono::seconds kWorkerTimeout{120};
// Most chats take less than this, so a burst of them needs no more workers.
constexpr std::chrono::milliseconds kWaitForWorker{25};
constexpr std::chrono::seconds kSpareWorkerLife{60};

tl::unexpected<Error> TemplateFailure(ErrorCode code, const std::string& cause) {
  return Fail(code, "chat template: " + cause);
}

tl::unexpected<Error> Abandoned() {
  return Fail(ErrorCode::kUnavailable, "the request was abandoned");
}

Result<Json> Checked(Result<Json> reply) {
  if (!reply) return TemplateFailure(reply.error().code, reply.error().message);
  if (reply->contains("dropped")) {
    return TemplateFailure(ErrorCode::kUnsupported,
                           "it would leave " + reply->value("dropped", "") + " out of the prompt");
  }
  if (!reply->contains("template_error")) return reply;
  return TemplateFailure(ErrorCode::kInvalidArgument, reply->value("template_error", ""));
}

// Each piece but the first begins where a reserved token is meant.
Result<RenderedChat> JoinPieces(const Json& reply) {
  if (!reply.contains("pieces")) return Abandoned();
  RenderedChat chat;
  for (const Json& piece : reply["pieces"]) {
    chat.text += piece.get_ref<const std::string&>();
    chat.token_starts.push_back(chat.text.size());
  }
  chat.token_starts.pop_back();
  return chat;
}

}  // namespace

ChatTemplate::ChatTemplate(std::string source, TemplateTokens tokens, ChatTemplateLimits limits)
    : source_(std::move(source)), tokens_(std::move(tokens)), limits_(limits) {}

Status ChatTemplate::Start() {
  return StartWorker(slot_).map([&](Worker worker) { Release(std::move(worker)); });
}

Result<RenderedChat> ChatTemplate::Render(const Json& variables, const std::stop_token& stop) {
  Result<Worker> worker = Acquire(stop);
  if (!worker) return Fail(worker.error());
  Result<Json> reply = worker->process->Call(variables, steady_clock::now() + kWorkerTimeout, stop);
  // After a failure of the process itself, the worker ends here.
  if (reply) Release(std::move(*worker));
  return Checked(std::move(reply)).and_then(JoinPieces);
}

// The slot is taken under the lock, so a worker counts against the limit while it is still
// starting.
Result<ChatTemplate::Worker> ChatTemplate::Acquire(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  const auto workers = [&] { return slot_.use_count() - 1; };
  while (!stop.stop_requested()) {
    released_.wait_for(lock, kWaitForWorker, [&] { return !idle_.empty() || workers() == 0; });
    if (!idle_.empty()) {
      Worker worker = std::move(idle_.back());
      idle_.pop_back();
      if (!worker.process->HasExited()) return worker;
    } else if (workers() < limits_.max_workers) {
      std::shared_ptr<const char> slot = slot_;
      lock.unlock();
      return StartWorker(std::move(slot));
    }
  }
  return Abandoned();
}

// The most recent worker is used first, so those that a burst started grow old, and end one by one.
void ChatTemplate::Release(Worker worker) {
  const Instant now = worker.idle_since = steady_clock::now();
  Worker spare;  // Ends after the lock is given up.
  const std::scoped_lock lock(mutex_);
  idle_.push_back(std::move(worker));
  if (now - idle_.front().idle_since > kSpareWorkerLife) {
    spare = std::move(idle_.front());
    idle_.erase(idle_.begin());
  }
  released_.notify_one();
}

Result<ChatTemplate::Worker> ChatTemplate::StartWorker(std::shared_ptr<const char> slot) const {
  auto process = PythonProcess::Start("chat_worker");
  if (!process) return TemplateFailure(process.error().code, process.error().message);
  const Json tokens = {{"bos", tokens_.bos},           {"eos", tokens_.eos},
                       {"reserved", tokens_.reserved}, {"reply_marks", tokens_.reply_marks},
                       {"shown", tokens_.shown},       {"hidden", tokens_.hidden}};
  const Json setup = {{"source", source_},
                      {"tokens", tokens},
                      {"cpu_time_ms", limits_.cpu_time.count()},
                      {"memory_bytes", limits_.memory_bytes},
                      {"max_output_bytes", limits_.max_output_bytes}};
  const Result<Json> ready = Checked((*process)->Call(setup, steady_clock::now() + kWorkerTimeout));
  if (!ready) return Fail(ready.error());
  return Worker{.process = std::move(*process), .slot = std::move(slot)};
}

}  // namespace kvkeep
