// A model's Jinja chat template. It is code from a downloaded file, so it runs in Jinja2's sandbox,
// in a child process with limits of time and memory. Owns that process, and replaces it after a
// timeout or a crash. Thread-safe: calls block, and are served one at a time.
#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <mutex>
#include <string>

#include "chat/python_process.h"
#include "json/json.h"
#include "kvkeep/result.h"

namespace kvkeep {

struct ChatTemplateLimits {
  std::chrono::milliseconds timeout{5000};  // For one Render, without the worker's start.
  size_t memory_bytes = size_t{1} << 30;    // The worker's address space.
  size_t max_output_bytes = size_t{64} << 20;
};

class ChatTemplate {
 public:
  // Starts nothing, and so needs no Python.
  ChatTemplate(std::string source, std::string bos_text, std::string eos_text,
               ChatTemplateLimits limits = {});

  // Starts the worker and compiles the template, which otherwise the first Render does. Fails as
  // Render does, and a later call tries again.
  Status Start();

  // `variables` is an object: `messages`, `add_generation_prompt` and so on. Fails with
  // kInvalidArgument if the template does, in its own words, which may quote the prompt: return
  // them to the client, and never log them. Fails with kUnavailable if there is no Python, or if
  // the worker crashes or runs out of time.
  Result<std::string> Render(const Json& variables);

 private:
  Status EnsureWorker();

  const std::string source_;
  const std::string bos_text_;
  const std::string eos_text_;
  const ChatTemplateLimits limits_;

  std::mutex mutex_;
  std::unique_ptr<PythonProcess> worker_;  // Null, or waiting for variables.
};

}  // namespace kvkeep
