// What the readers of OpenAI's and Anthropic's chats have in common. Each makes the variables of a
// chat template, in the shapes that transformers gives them. Errors are left in the body's status.
#pragma once

#include <cstddef>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "lib/json/field.h"
#include "server/chat/prompt_builder.h"
#include "server/chat/reply_grammar.h"
#include "server/generation/generation_request.h"

namespace kvkeep {

inline constexpr size_t kMaxTools = 1024;

using ToolNames = std::set<std::string>;

std::vector<Field> ListMessages(const Field& body);
std::vector<Field> ListTools(const Field& body, const ChatDialect& dialect);

// Rejects `field` if the template would pass over it.
void RequireTools(const Field& field, const ChatDialect& dialect);

// A string, or text parts, which are joined with line breaks as in vLLM.
std::string ReadText(const Field& content);

// Adds it to `names`, which must not have it.
std::string ReadToolName(const Field& field, ToolNames& names);

Json TemplateCall(const std::string& id, const std::string& name, Json arguments);

// Adds `chat_template_kwargs`, and drops the billing header.
void FinishVariables(const Field& body, const PromptBuilder& prompts, Json& variables);

// It borrows the document.
JsonSchema ReadSchema(const Field& schema, bool strict);

// Narrows the demand to one call of the tool that `name` names.
void ForceTool(const Field& name, ReplyDemand& demand);

// Gives the request the chat's prompt, and the syntax and grammar of its reply. The reply goes on
// from `prefill`, with which the prompt ends.
Status AddChat(const Json& variables, bool add_special, const ReplyDemand& demand,
               const PromptBuilder& prompts, GenerationRequest& request,
               std::string_view prefill = {});

}  // namespace kvkeep
