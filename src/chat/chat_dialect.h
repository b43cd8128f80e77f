// What a chat template's source shows of the model's ways: how it calls tools, and whether it
// reasons first.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "chat/reply_syntax.h"
#include "json/json.h"

namespace kvkeep {

struct ChatOptions {
  std::optional<std::string> template_source;  // In place of the model's own.
  std::optional<ToolFormat> tool_format;       // In place of what the template shows.
  bool keep_billing_header = false;
};

struct ChatDialect {
  static ChatDialect Of(std::string_view template_source);

  // How a reply to this rendered prompt begins.
  ReplySyntax::Reasoning ReasoningAfter(std::string_view prompt) const;

  // For a template that has refused `variables`: the same chat within what the format's own
  // templates take, if that differs.
  std::optional<Json> Adapt(const Json& variables) const;

  ToolFormat tool_format = ToolFormat::kNone;
  bool reasons = false;
  bool takes_effort = false;  // It reads `reasoning_effort` or `enable_thinking`.
};

// Gives an assistant's text a message of its own, ahead of the calls that came with it: some
// templates, Llama's among them, pass over it there. Nothing if the chat has no such text.
std::optional<Json> WithTextApartFromCalls(Json variables);

// Takes out a first line that begins with `x-anthropic-billing-header:`, and the empty ones after
// it. A coding agent puts it ahead of its system prompt, with a value that changes at each request.
void DropBillingHeader(std::string& system_text);

}  // namespace kvkeep
