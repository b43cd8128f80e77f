#include "server/api/chat_request.h"

#include <fmt/format.h>

#include <algorithm>
#include <memory>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/api/generation_fields.h"

namespace kvkeep {
namespace {

constexpr size_t kMaxMessages = 16384;
constexpr size_t kMaxToolNameBytes = 256;
constexpr size_t kMaxTemplateArguments = 64;
// Each choice has a copy of its own.
constexpr size_t kMaxGrammarBytesInAll = 2 << 20;

ReplySyntax SyntaxFor(const ChatDialect& dialect, std::string_view prompt,
                      const ReplyDemand& demand) {
  ReplySyntax syntax{.reasoning = dialect.ReasoningAfter(prompt),
                     .tool_format = demand.tools.empty() ? nullptr : dialect.tool_format,
                     .single_call = demand.single_call,
                     .text_is_json = demand.json.has_value()};
  if (demand.calls == ReplyDemand::Calls::kNone) return syntax;
  for (const auto& [name, parameters] : demand.tools) syntax.tool_names.insert(name);
  return syntax;
}

Status AddReasoningBudget(std::optional<int32_t> budget, const PromptBuilder& prompts,
                          ReplySyntax& syntax) {
  if (!budget || syntax.reasoning == ReplySyntax::Reasoning::kNone) return {};
  return prompts.FromText("\n" + std::string(kReasoningClose), /*add_special=*/false)
      .map([&](std::vector<Token> tokens) {
        syntax.reasoning_budget = *budget;
        syntax.reasoning_end = std::move(tokens);
      });
}

Status AddGrammar(const ReplyDemand& demand, GenerationRequest& request) {
  if (!demand.NeedsGrammar()) return {};
  if (request.beams) {
    return Fail(ErrorCode::kUnsupported,
                "'use_beam_search' is not supported with 'response_format', strict tools, or a "
                "'tool_choice' other than \"auto\".",
                "use_beam_search");
  }
  Result<Grammar> grammar = ReplyGrammar(*request.reply.syntax, demand);
  if (!grammar) return Fail(grammar.error());
  if (const size_t most = kMaxGrammarBytesInAll / grammar->gbnf.size();
      request.num_choices() > most) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("'n' is over the limit of {} for schemas of this size.", most), "n");
  }
  request.reply.grammar = std::move(*grammar);
  return {};
}

}  // namespace

std::vector<Field> ListMessages(const Field& body) {
  std::vector<Field> messages = body["messages"].Required().Items(kMaxMessages);
  if (messages.empty()) body["messages"].Reject("must not be empty");
  return messages;
}

std::vector<Field> ListTools(const Field& body, const ChatDialect& dialect) {
  std::vector<Field> tools = body["tools"].Items(kMaxTools);
  if (!tools.empty()) RequireTools(body["tools"], dialect);
  return tools;
}

void RequireTools(const Field& field, const ChatDialect& dialect) {
  if (dialect.tool_format != nullptr) return;
  field.Reject(
      "needs a chat template with Hermes's or Llama 3's tool format, and this model's has neither. "
      "Start the server with --chat-template or --tool-call-parser",
      ErrorCode::kUnsupported);
}

std::string ReadText(const Field& content) {
  if (!content.present() || content.is_string()) return content.String().value_or("");
  if (!content.is_array()) content.Reject("must be a string or an array of text parts");
  std::string text;
  for (size_t i = 0, size = content.ArraySize(); i < size && content.status(); ++i) {
    const Field part = content[i];
    if (part["type"].Required().String() != "text") {
      part["type"].Reject("must be \"text\"; no other content is supported",
                          ErrorCode::kUnsupported);
    }
    if (i > 0) text += '\n';
    text += part["text"].Required().String().value_or("");
  }
  return text;
}

// Templates put a name between quotes as it is.
std::string ReadToolName(const Field& field, ToolNames& names) {
  std::string name = field.Required().String(kMaxToolNameBytes).value_or("");
  const auto needs_escape = [](unsigned char byte) {
    return byte < ' ' || byte == '"' || byte == '\\';
  };
  if (name.empty() || std::ranges::any_of(name, needs_escape)) {
    field.Reject("must be a name with no quote, backslash or control character");
  }
  if (!names.insert(name).second) field.Reject("is the name of an earlier tool");
  return name;
}

Json TemplateCall(const std::string& id, const std::string& name, Json arguments) {
  return {{"id", id},
          {"type", "function"},
          {"function", {{"name", name}, {"arguments", std::move(arguments)}}}};
}

void FinishVariables(const Field& body, const PromptBuilder& prompts, Json& variables) {
  const Field given = body["chat_template_kwargs"];
  if (const Json* arguments = given.Object(kMaxTemplateArguments)) {
    for (const char* key : {"messages", "tools", "add_generation_prompt"}) {
      if (arguments->contains(key)) given[key].Reject("belongs in the body itself");
    }
    for (const char* key : {kPrefillVariable, kEffortHintVariable}) {
      if (arguments->contains(key)) given[key].Reject("is a reserved name");
    }
    variables.update(*arguments);
  }
  // This caller's replies show control tokens, so those that it sends back may spell some.
  if (body["skip_special_tokens"].Bool() == false) variables["skip_special_tokens"] = false;
  if (!body.status() || prompts.chat().keeps_billing_header()) return;
  for (Json& message : variables["messages"]) {
    if (message["role"] == "system") DropBillingHeader(message["content"].get_ref<std::string&>());
  }
}

JsonSchema ReadSchema(const Field& schema, bool strict) {
  return {.schema = schema.Object(), .path = schema.path(), .strict = strict};
}

void ForceTool(const Field& name, ReplyDemand& demand) {
  auto forced = demand.tools.extract(name.Required().String().value_or(""));
  if (!forced) name.Reject("is not the name of one of 'tools'");
  demand.tools.clear();
  demand.tools.insert(std::move(forced));
  demand.calls = ReplyDemand::Calls::kRequired;
  demand.single_call = true;
}

Status AddChat(const Json& variables, bool add_special, const ReplyDemand& demand,
               const PromptBuilder& prompts, GenerationRequest& request, std::string_view prefill) {
  Result<RenderedChat> chat = prompts.RenderChat(variables, prefill);
  if (!chat) return Fail(chat.error());
  if (const Json& first = variables["messages"].front(); first["role"] == "system") {
    request.system_text = first["content"];
  }
  const std::string_view before_reply(chat->text.data(), chat->text.size() - prefill.size());
  ReplySyntax syntax = SyntaxFor(prompts.chat().dialect(), before_reply, demand);
  if (!prefill.empty()) {
    if (demand.json || demand.calls == ReplyDemand::Calls::kRequired ||
        syntax.reasoning == ReplySyntax::Reasoning::kOpenedByPrompt) {
      return Fail(ErrorCode::kUnsupported,
                  "A reply cannot be prefilled if it must be JSON or a call, or if the chat "
                  "template begins it with reasoning.",
                  "messages");
    }
    syntax.reasoning = ReplySyntax::Reasoning::kNone;
  }
  return AddPrompt(prompts.FromRendered(*chat, add_special), "messages", prompts, request)
      .and_then([&] { return AddReasoningBudget(request.reasoning_budget, prompts, syntax); })
      .and_then([&] {
        request.reply.syntax = std::make_shared<ReplySyntax>(std::move(syntax));
        return AddGrammar(demand, request);
      });
}

}  // namespace kvkeep
