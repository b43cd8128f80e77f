// Renders chats to text with a model's template, and knows the model's dialect. Thread-safe: calls
// block.
#pragma once

#include <memory>
#include <string>

#include "chat/chat_dialect.h"
#include "chat/chat_template.h"
#include "json/json.h"
#include "kvkeep/result.h"
#include "llama/vocabulary.h"

namespace kvkeep {

class ChatRenderer {
 public:
  ChatRenderer(const Vocabulary& vocabulary, const ChatOptions& options);

  Status Prepare() const;  // Starts the worker of the default template, if there is one.

  // `variables` are the template's: `messages`, `tools`, `add_generation_prompt` and so on.
  Result<std::string> Render(const Json& variables) const;

  const ChatDialect& dialect() const { return dialect_; }
  bool keeps_billing_header() const { return keeps_billing_header_; }

 private:
  ChatDialect dialect_;
  const bool keeps_billing_header_;
  std::unique_ptr<ChatTemplate> template_;       // Null if the model has none.
  std::unique_ptr<ChatTemplate> tool_template_;  // Some models have a second, for chats with tools.
};

}  // namespace kvkeep
