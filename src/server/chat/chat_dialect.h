// What a chat template's source shows of the model's ways: how it calls tools, and whether it
// reasons first.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "lib/json/json.h"
#include "server/chat/reasoning_format.h"
#include "server/chat/tool_formats/tool_format.h"

namespace kvkeep {

struct ChatOptions {
  std::optional<std::string> template_source;  // In place of the model's own.
  const ToolFormat* tool_format = nullptr;     // In place of what the template shows.
  bool keep_billing_header = false;
};

struct ChatDialect {
  static ChatDialect Of(std::string_view template_source);

  // In place of the format that the template shows, unless that is one of the same name.
  void SetToolFormat(const ToolFormat& format);

  // How a reply to this rendered prompt begins.
  ReplySyntax::Reasoning ReasoningAfter(std::string_view prompt) const;

  // The same chat with what the template would not read put where it will, if it may have any such
  // part. Each message's form depends only on those before it, so a chat that grows keeps its
  // prefix.
  std::optional<Json> Prepare(const Json& variables) const;

  // For a template that has refused `variables`: the same chat within what the format's own
  // templates take, if that differs.
  std::optional<Json> Adapt(const Json& variables) const;

  const ToolFormat* tool_format = &GenericFormat();  // Never null.
  TemplateGaps gaps;
  const ReasoningFormat* reasoning_format = &ThinkTags();  // Never null.
  bool reasons = false;
  bool takes_effort = false;  // It reads `reasoning_effort` or `enable_thinking`.
};

// The same messages, with one for each call and then that call's result. Llama's and gpt-oss's
// templates take no more.
Json OneCallAtATime(const Json& messages);

// The same chat, with the part that `complaint` says a template drops in a place where it may not.
// Nothing if there is no other place, so calls on its own results come to an end.
std::optional<Json> WithDroppedPartMoved(Json variables, std::string_view complaint);

// For a template that has refused `variables`: the same chat, one step nearer to turns of the user
// and the assistant that alternate. Nothing after the last of four steps.
std::optional<Json> WithStricterTurns(Json variables);

// Takes out a first line that begins with `x-anthropic-billing-header:`, and the empty ones after
// it. A coding agent puts it ahead of its system prompt, with a value that changes at each request.
void DropBillingHeader(std::string& system_text);

}  // namespace kvkeep
