// Renders chats to text with a model's template, and knows the model's dialect. Thread-safe: calls
// block.
#pragma once

#include <memory>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "kvkeep/result.h"
#include "lib/json/json.h"
#include "server/chat/chat_dialect.h"
#include "server/chat/chat_template.h"
#include "server/llama/vocabulary.h"

namespace kvkeep {

class ChatRenderer {
 public:
  ChatRenderer(const Vocabulary& vocabulary, const ChatOptions& options);

  // Starts a worker for the default template, if there is one, so that the first chat need not
  // wait. Fails with kUnsupported only if the options name a format of calls, and the template
  // drops tools, calls or results.
  Status Prepare() const;

  // `given` has the template's variables: `messages`, `tools`, `add_generation_prompt` and so on.
  Result<RenderedChat> Render(const Json& given, const std::stop_token& stop = {}) const;

  // Those that give a chat its structure, sorted: control tokens, and added tokens such as Qwen's
  // `<tool_call>`. Others, such as Gemma's `<table>`, are part of the model's way to spell text.
  std::span<const Token> reserved_tokens() const { return reserved_tokens_; }

  const ChatDialect& dialect() const { return dialect_; }
  bool keeps_billing_header() const { return keeps_billing_header_; }

 private:
  ChatDialect dialect_;
  const bool keeps_billing_header_;
  const bool promises_tools_;
  std::vector<Token> reserved_tokens_;
  std::unique_ptr<ChatTemplate> template_;       // Null if the model has none.
  std::unique_ptr<ChatTemplate> tool_template_;  // Some models have a second, for chats with tools.
};

}  // namespace kvkeep
