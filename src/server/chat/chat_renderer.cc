#include "server/chat/chat_renderer.h"

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>
#include <optional>
#include <string_view>
#include <utility>

namespace kvkeep {
namespace {

// Some models add words or runs of white space as tokens, and any template has those too.
bool IsPlainByte(char byte) {
  return static_cast<uint8_t>(byte) <= ' ' || std::isalnum(static_cast<uint8_t>(byte)) != 0;
}

// For an added token that is not a control token. A template may put one together from parts, but
// then it has the bars that no natural text has.
bool GivesStructure(std::string_view spelling, std::string_view templates) {
  if (spelling.starts_with("<|") || spelling.starts_with("<｜")) return true;
  const bool is_tag =
      spelling.starts_with('<') || spelling.starts_with('[') || spelling.starts_with("◁");
  return is_tag && spelling.size() > 2 &&
         (IsReplyMark(spelling) || templates.find(spelling) != std::string_view::npos);
}

TemplateTokens ListTemplateTokens(const Vocabulary& vocabulary, const ChatOptions& options,
                                  std::vector<Token>& reserved) {
  const std::string templates = options.template_source.value_or("") +
                                vocabulary.chat_template().value_or("") +
                                vocabulary.chat_template("tool_use").value_or("");
  TemplateTokens tokens{.bos = vocabulary.bos_text(), .eos = vocabulary.eos_text()};
  for (Token token = 0; token < vocabulary.size(); ++token) {
    if (!vocabulary.IsMatchedWhole(token)) continue;
    const std::string spelling = vocabulary.Piece(token);
    if (std::ranges::all_of(spelling, IsPlainByte)) continue;
    const bool is_control = vocabulary.IsControl(token) || vocabulary.IsUnknown(token);
    const bool ends_reply = vocabulary.EndsGeneration(token);
    if (!is_control && !ends_reply && !GivesStructure(spelling, templates)) continue;
    reserved.push_back(token);
    tokens.reserved.push_back(spelling);
    if (ends_reply) continue;
    if (IsReplyMark(spelling)) tokens.reply_marks.push_back(spelling);
    (is_control ? tokens.hidden : tokens.shown).push_back(spelling);
  }
  return tokens;
}

bool UsesTools(const Json& variables) {
  return variables.contains("tools") ||
         std::ranges::any_of(variables["messages"],
                             [](const auto& message) { return message.contains("tool_calls"); });
}

}  // namespace

ChatRenderer::ChatRenderer(const Vocabulary& vocabulary, const ChatOptions& options)
    : keeps_billing_header_(options.keep_billing_header),
      promises_tools_(options.tool_format != nullptr) {
  const TemplateTokens tokens = ListTemplateTokens(vocabulary, options, reserved_tokens_);
  const auto add = [&](const std::optional<std::string>& source) -> std::unique_ptr<ChatTemplate> {
    if (!source) return nullptr;
    const ChatDialect earlier = std::exchange(dialect_, ChatDialect::Of(*source));
    if (!dialect_.reasons) dialect_.reasoning_format = earlier.reasoning_format;
    dialect_.reasons |= earlier.reasons;
    dialect_.takes_effort |= earlier.takes_effort;
    return std::make_unique<ChatTemplate>(*source, tokens);
  };
  template_ = add(options.template_source ? options.template_source : vocabulary.chat_template());
  if (!options.template_source) tool_template_ = add(vocabulary.chat_template("tool_use"));
  if (promises_tools_) dialect_.SetToolFormat(*options.tool_format);
}

Status ChatRenderer::Prepare() const {
  Status started = template_ ? template_->Start() : Status{};
  if (!started || !promises_tools_) return started;
  const Json with_call = ParseJson(R"({
    "messages": [
      {"role": "user", "content": "Hello"},
      {"role": "assistant", "content": "", "tool_calls": [
        {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {}}}]},
      {"role": "tool", "content": "Done", "tool_call_id": "123456789"}],
    "tools": [{"type": "function", "function": {"name": "f"}}],
    "add_generation_prompt": true})")
                             .value();
  // A template that drops tools may refuse a result, which would hide that.
  Json without_call = with_call;
  without_call["messages"] = Json::array({with_call["messages"].front()});
  for (const Json& variables : {without_call, with_call}) {
    const Result<RenderedChat> probe = Render(variables);
    if (probe || probe.error().code != ErrorCode::kUnsupported) continue;
    return Fail(
        ErrorCode::kUnsupported,
        "--tool-call-parser needs a chat template that shows the model its tools, calls and "
        "results, and this one leaves them out; give another with --chat-template (" +
            probe.error().message + ")");
  }
  return {};
}

Result<RenderedChat> ChatRenderer::Render(const Json& given, const std::stop_token& stop) const {
  const std::optional<Json> prepared = dialect_.Prepare(given);
  const Json& variables = prepared ? *prepared : given;
  ChatTemplate* chosen =
      (tool_template_ && UsesTools(variables) ? tool_template_ : template_).get();
  if (chosen == nullptr) {
    return Fail(ErrorCode::kInvalidArgument,
                "This model has no chat template, so it cannot take 'messages'. Send a 'prompt' to "
                "/v1/completions, or start the server with --chat-template.");
  }
  Result<RenderedChat> chat = chosen->Render(variables, stop);
  // The chat is changed only if the template refuses it or drops a part, so that a template which
  // takes it gives what transformers would.
  std::optional<Json> adapted;
  if (!chat && chat.error().code == ErrorCode::kInvalidArgument)
    adapted = dialect_.Adapt(variables);
  if (adapted) chat = chosen->Render(*adapted, stop);
  while (!chat && chat.error().code == ErrorCode::kInvalidArgument) {
    adapted = WithStricterTurns(adapted.value_or(variables));
    if (!adapted) break;
    chat = chosen->Render(*adapted, stop);
  }
  while (!chat && chat.error().code == ErrorCode::kUnsupported) {
    adapted = WithDroppedPartMoved(adapted.value_or(variables), chat.error().message);
    if (!adapted) break;
    Result<RenderedChat> other = chosen->Render(*adapted, stop);
    // If the template refuses that form, the cause is still what it dropped of the last.
    if (!other && other.error().code == ErrorCode::kInvalidArgument) break;
    chat = std::move(other);
  }
  return chat;
}

}  // namespace kvkeep
