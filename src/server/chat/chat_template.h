// A model's Jinja chat template. It is code from a downloaded file, so it runs in Jinja2's sandbox,
// in child processes with a low priority and limits of time and memory. Owns those processes.
// Thread-safe: calls block, and one that finds every process busy starts another, up to a limit.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <stop_token>
#include <string>
#include <vector>

#include "kvkeep/result.h"
#include "lib/base/instant.h"
#include "lib/json/json.h"
#include "server/chat/python_process.h"

namespace kvkeep {

// The spellings of the tokens that a template must know.
struct TemplateTokens {
  std::string bos;
  std::string eos;
  std::vector<std::string> reserved;  // Text, unless the template writes them or a reply has them.
  // The reserved ones that a reply may have. Only the first count even if turns have them too.
  std::vector<std::string> reply_marks;
  std::vector<std::string> shown;
  std::vector<std::string> hidden;  // Shown only if the variable `skip_special_tokens` is false.
};

// Variables for python/kvkeep/_jobs/chat_worker.py, with names that no template can spell.
// An assistant's text, with which the rendered chat is to end.
inline constexpr const char* kPrefillVariable = "kvkeep.prefill";
// If true, it ends with the last message's text, as with transformers' `continue_final_message`.
inline constexpr const char* kContinueVariable = "kvkeep.continue";
// A value of `reasoning_effort` to do without, should the template refuse the chat with it.
inline constexpr const char* kEffortHintVariable = "kvkeep.effort_hint";

struct RenderedChat {
  std::string text;
  std::vector<size_t> token_starts;  // Where a reserved token is meant. Sorted.
};

struct ChatTemplateLimits {
  // For one Render, without the worker's start. A chat is rendered twice, to find what is dropped.
  std::chrono::milliseconds cpu_time{10'000};
  size_t memory_bytes = size_t{1} << 30;  // A worker's address space.
  size_t max_output_bytes = size_t{64} << 20;
  int32_t max_workers = 32;
};

class ChatTemplate {
 public:
  // Starts nothing, and so needs no Python.
  ChatTemplate(std::string source, TemplateTokens tokens, ChatTemplateLimits limits = {});

  // Starts a worker and compiles the template, which otherwise the first Render does. Fails as
  // Render does, and a later call tries again.
  Status Start();

  // `variables` is an object: `messages`, `add_generation_prompt` and so on. Fails with
  // - kInvalidArgument if the template does, in its own words, which may quote the prompt: return
  //   them to the client, and never log them;
  // - kUnsupported if it leaves a tool, a call or a message out;
  // - kUnavailable if there is no Python, if the worker crashes or runs out of time, and soon after
  //   `stop` is requested.
  Result<RenderedChat> Render(const Json& variables, const std::stop_token& stop = {});

 private:
  struct Worker {
    std::unique_ptr<PythonProcess> process;
    std::shared_ptr<const char> slot;
    Instant idle_since;
  };

  Result<Worker> Acquire(const std::stop_token& stop);
  void Release(Worker worker);
  Result<Worker> StartWorker(std::shared_ptr<const char> slot) const;

  const std::string source_;
  const TemplateTokens tokens_;
  const ChatTemplateLimits limits_;

  std::mutex mutex_;
  std::condition_variable released_;
  std::vector<Worker> idle_;  // The most recently used last.
  // Each worker holds a copy, so they are counted however they end.
  const std::shared_ptr<const char> slot_ = std::make_shared<char>();
};

}  // namespace kvkeep
