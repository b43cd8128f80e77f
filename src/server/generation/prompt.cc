#include "server/generation/prompt.h"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "server/generation/chat_resume_points.h"
#include "server/text/detokenize.h"

namespace kvkeep {
namespace {

// Each choice has a copy of its own.
constexpr size_t kMaxGrammarBytesInAll = 2 << 20;
// Each takes some 40 bytes of a reply, and a prompt that is cached costs next to nothing.
constexpr int64_t kMaxEchoedEntries = 4 << 20;
// Tokens do not bound these: a template may trim what is echoed, and a token can be long.
constexpr size_t kMaxEchoedBytes = 32 << 20;

// Templates test whether a key is there, so what a message lacks is left out, and not null. One
// that prints a whole object shows its keys in this order, which is then a part of block keys.
Json TemplateMessage(ChatMessage message) {
  Json json = {{"role", message.role}, {"content", std::move(message.content)}};
  if (message.name) json["name"] = std::move(*message.name);
  if (message.reasoning) json["reasoning_content"] = std::move(*message.reasoning);
  if (message.tool_call_id) json["tool_call_id"] = std::move(*message.tool_call_id);
  for (auto& [id, name, arguments] : message.tool_calls) {
    json["tool_calls"].push_back(
        {{"id", id},
         {"type", "function"},
         {"function", {{"name", name}, {"arguments", std::move(arguments)}}}});
  }
  return json;
}

// Moves the chat's texts into the variables that transformers would give its template.
Json TakeVariables(Chat& chat, const PromptBuilder& prompts) {
  Json messages = Json::array();
  for (ChatMessage& message : chat.messages) {
    if (message.role == "system" && !prompts.chat().keeps_billing_header()) {
      DropBillingHeader(message.content);
    }
    messages.push_back(TemplateMessage(std::move(message)));
  }
  // An ordered object copies its members as it grows, so it has every key before the large values.
  Json variables = std::move(chat.variables);
  variables["messages"] = nullptr;
  if (!chat.tools.empty()) variables["tools"] = std::move(chat.tools);
  variables["messages"] = std::move(messages);
  return variables;
}

Result<std::vector<Token>> Blame(std::string_view field, Result<std::vector<Token>> tokens) {
  if (!tokens && tokens.error().field.empty()) tokens.error().field = field;
  return tokens;
}

Result<std::vector<Token>> TokensOf(TextOrTokens prompt, bool add_special,
                                    const PromptBuilder& prompts) {
  const std::string* text = std::get_if<std::string>(&prompt);
  if (text == nullptr) return std::get<std::vector<Token>>(std::move(prompt));
  return Blame("prompt", prompts.FromText(*text, add_special));
}

Result<std::vector<Token>> TokensOfChat(const Json& variables, std::string_view prefill,
                                        bool add_special, const PromptBuilder& prompts) {
  return prompts.RenderChat(variables, prefill).and_then([&](const RenderedChat& rendered) {
    return Blame("messages", prompts.FromRendered(rendered, add_special));
  });
}

// Appends the prompt, if a reply can follow it.
Status AddPrompt(Result<std::vector<Token>> prompt, const char* field, const PromptBuilder& prompts,
                 TokenizedRequest& request) {
  if (!prompt) return Fail(prompt.error());
  if (const Status fits = prompts.CheckLength(std::ssize(*prompt)); !fits) {
    return Fail(fits.error().code, fits.error().message, field);
  }
  if (prompt->empty()) {
    return Fail(ErrorCode::kInvalidArgument, fmt::format("'{}' must not be empty.", field), field);
  }
  request.prompts.push_back(std::move(*prompt));
  return {};
}

// `text` is the rendered chat, which ends with the prefill. `last` is its last message.
Result<ReplySyntax> SyntaxAfter(std::string_view text, const Json& last, const Chat& chat,
                                std::optional<int32_t> reasoning_budget,
                                const PromptBuilder& prompts) {
  const ChatDialect& dialect = prompts.chat().dialect();
  const ReplyDemand& demand = chat.demand;
  text.remove_suffix(chat.prefill.size());
  ReplySyntax syntax{.reasoning = dialect.ReasoningAfter(text),
                     .single_call = demand.single_call,
                     .text_is_json = demand.json.has_value(),
                     .reasoning_format = dialect.reasoning_format,
                     .argument_types = dialect.tool_format->ArgumentTypes(demand)};
  if (!demand.tools.empty()) syntax.tool_format = dialect.tool_format;
  if (demand.calls != ReplyDemand::Calls::kNone) {
    for (const auto& [name, parameters] : demand.tools) syntax.tool_names.insert(name);
  }
  if (!chat.prefill.empty()) {
    if (demand.json || demand.calls == ReplyDemand::Calls::kRequired ||
        syntax.reasoning == ReplySyntax::Reasoning::kOpenedByPrompt) {
      return Fail(ErrorCode::kUnsupported,
                  "A reply cannot be prefilled if it must be JSON or a call, or if the chat "
                  "template begins it with reasoning.",
                  "messages");
    }
    syntax.reasoning = ReplySyntax::Reasoning::kNone;
  }
  if (chat.continues_last_message) {
    const auto& begun = last["content"].get_ref<const std::string&>();
    syntax.reasoning = dialect.reasons && last["role"] == "assistant"
                           ? dialect.reasoning_format->AfterBegun(text, begun)
                           : ReplySyntax::Reasoning::kNone;
  }
  if (!reasoning_budget || syntax.reasoning == ReplySyntax::Reasoning::kNone) return syntax;
  return prompts.FromText(dialect.reasoning_format->End(syntax), /*add_special=*/false)
      .map([&](std::vector<Token> tokens) {
        syntax.reasoning_budget = *reasoning_budget;
        syntax.reasoning_end = std::move(tokens);
        return std::move(syntax);
      });
}

// A lazy grammar was not asked for, so the request does without one that it cannot have.
Status AddGrammar(const ReplyDemand& demand, TokenizedRequest& request) {
  const bool is_needed = demand.NeedsGrammar();
  const bool samples = !request.options.beams && request.options.max_tokens > 0;
  if (!is_needed && !(samples && demand.calls == ReplyDemand::Calls::kAllowed)) return {};
  Result<Grammar> grammar =
      ReplyGrammar(*request.syntax, demand, kMaxGrammarBytesInAll / request.num_choices());
  if (!grammar) return is_needed ? Fail(grammar.error()) : Status{};
  if (const size_t most = kMaxGrammarBytesInAll / grammar->gbnf.size();
      request.num_choices() > most) {
    if (!is_needed) return {};
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("'n' is over the limit of {} for schemas of this size.", most), "n");
  }
  request.grammar = std::move(*grammar);
  return {};
}

// Only the template knows where a message ends, so this finds how far the prompt agrees with that
// of a chat which goes on differently from there. If it refuses that chat, all is retained.
void RetainOnly(size_t num_messages, const ChatPrompt& prompt, CacheRetention& retention) {
  if (num_messages >= prompt.variables["messages"].size()) return;
  retention.tokens = prompt.SharedWith(num_messages, {TemplateMessage({.role = "user"})})
                         .value_or(retention.tokens);
}

void PlanCaching(const Chat& chat, const ChatPrompt& prompt, TokenizedRequest& request) {
  DeliveryOptions& delivery = request.delivery;
  RetainOnly(chat.retained_messages, prompt, delivery.retention);
  if (!prompt.builder.model_has_state()) return;
  delivery.resume_points =
      FindChatResumePoints(prompt, chat.breakpoints, request.options.only_warms());
  // The end of what is retained gets a checkpoint too, which would follow the last mark's closely.
  int32_t& retained = delivery.retention.tokens;
  const auto after = std::ranges::upper_bound(delivery.resume_points, retained);
  if (retained < std::ssize(prompt.tokens) && after != delivery.resume_points.begin() &&
      retained - *std::prev(after) < kMinPointSpacingTokens) {
    retained = *std::prev(after);
  }
}

Status CheckBound(const std::optional<ContextBound>& bound, const PromptBuilder& prompts) {
  if (!prompts.model_has_state() || !bound || !bound->drops()) return {};
  const char* field = bound->budget_tokens > 0 ? "kv_budget" : "kv_window";
  return Fail(ErrorCode::kUnsupported,
              fmt::format("'{}' cannot apply to this model: it has recurrent layers, whose state "
                          "cannot drop tokens.",
                          field),
              field);
}

// As in vLLM, it is the last message if the reply is of that one's role.
std::string EchoOf(const Chat& chat) {
  const ChatMessage& last = chat.messages.back();
  const bool new_turn = chat.variables.value("add_generation_prompt", true);
  return !new_turn || last.role == "assistant" ? last.content : "";
}

Status AddEchoText(std::string text, TokenizedRequest& request) {
  size_t bytes = text.size();
  for (const std::string& earlier : request.echoes) bytes += earlier.size();
  if (bytes * request.options.replies_per_prompt > kMaxEchoedBytes) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("'echo' asks for more text than the limit of {} bytes in all choices.",
                            kMaxEchoedBytes),
                "echo");
  }
  request.echoes.push_back(std::move(text));
  return {};
}

Status CheckEchoSize(const TokenizedRequest& request) {
  const GenerationOptions& options = request.options;
  const int64_t of_echo = options.echo ? 1 + options.echo_logprobs.value_or(0) : 0;
  const int64_t for_a_token = of_echo + 1 + options.prompt_logprobs.value_or(-1);
  int64_t entries = 0;
  for (const std::vector<Token>& prompt : request.prompts) {
    entries += std::ssize(prompt) * for_a_token * options.replies_per_prompt;
  }
  if (entries <= kMaxEchoedEntries) return {};
  const char* field = options.echo ? "echo" : "prompt_logprobs";
  return Fail(ErrorCode::kInvalidArgument,
              fmt::format("'{}' asks for {} tokens and alternatives in all, over the limit of {}.",
                          field, entries, kMaxEchoedEntries),
              field);
}

Status AddBatch(std::vector<TextOrTokens>& batch, bool add_special, const PromptBuilder& prompts,
                TokenizedRequest& request) {
  for (TextOrTokens& prompt : batch) {
    const std::string* given = request.options.echo ? std::get_if<std::string>(&prompt) : nullptr;
    const bool spells_tokens = request.options.echo && given == nullptr;
    Status added = given != nullptr ? AddEchoText(*given, request) : Status{};
    if (!added) return added;
    added =
        AddPrompt(TokensOf(std::move(prompt), add_special, prompts), "prompt", prompts, request);
    if (added && spells_tokens) {
      Result<std::string> text = Detokenize(prompts.vocabulary(), request.prompts.back());
      if (!text) return Fail(text.error().code, text.error().message, "prompt");
      added = AddEchoText(std::move(*text), request);
    }
    if (!added) return added;
  }
  return {};
}

Status AddChat(Chat& chat, bool add_special, const PromptBuilder& prompts,
               TokenizedRequest& request) {
  if (request.options.echo) {
    if (Status added = AddEchoText(EchoOf(chat), request); !added) return added;
  }
  const Json variables = TakeVariables(chat, prompts);
  const Result<RenderedChat> rendered = prompts.RenderChat(variables, chat.prefill);
  if (!rendered) return Fail(rendered.error());
  if (const Json& first = variables["messages"].front(); first["role"] == "system") {
    request.delivery.system_text = first["content"];
  }
  return SyntaxAfter(rendered->text, variables["messages"].back(), chat,
                     request.options.reasoning_budget, prompts)
      .and_then([&](ReplySyntax syntax) {
        request.syntax = std::make_shared<ReplySyntax>(std::move(syntax));
        return AddPrompt(Blame("messages", prompts.FromRendered(*rendered, add_special)),
                         "messages", prompts, request);
      })
      .and_then([&] { return AddGrammar(chat.demand, request); })
      .map([&] {
        PlanCaching(chat, {prompts, variables, add_special, request.prompts.front()}, request);
      });
}

}  // namespace

Result<TokenizedRequest> MakePrompt(ApiRequest request, const PromptBuilder& prompts) {
  if (const Status valid = CheckBound(request.options.context_bound, prompts); !valid) {
    return Fail(valid.error());
  }
  const bool add_special = request.add_special_tokens;
  TokenizedRequest made{.options = std::move(request.options),
                        .delivery = std::move(request.delivery)};
  Status added;
  if (Chat* chat = std::get_if<Chat>(&request.input)) {
    added = AddChat(*chat, add_special, prompts, made);
  } else {
    added = AddBatch(std::get<std::vector<TextOrTokens>>(request.input), add_special, prompts, made)
                .and_then([&] { return AddGrammar(request.demand, made); });
  }
  return added.and_then([&] { return CheckEchoSize(made); }).map([&] { return std::move(made); });
}

Result<std::vector<Token>> TokenizePrompt(ApiRequest request, const PromptBuilder& prompts) {
  const bool add_special = request.add_special_tokens;
  if (auto* batch = std::get_if<std::vector<TextOrTokens>>(&request.input)) {
    return TokensOf(std::move(batch->front()), add_special, prompts);
  }
  Chat& chat = std::get<Chat>(request.input);
  return TokensOfChat(TakeVariables(chat, prompts), chat.prefill, add_special, prompts);
}

}  // namespace kvkeep
