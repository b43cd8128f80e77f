#include "chat/chat_renderer.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>

namespace kvkeep {
namespace {

bool UsesTools(const Json& variables) {
  return variables.contains("tools") ||
         std::ranges::any_of(variables["messages"],
                             [](const auto& message) { return message.contains("tool_calls"); });
}

}  // namespace

ChatRenderer::ChatRenderer(const Vocabulary& vocabulary, const ChatOptions& options)
    : keeps_billing_header_(options.keep_billing_header) {
  const auto add = [&](const std::optional<std::string>& source) -> std::unique_ptr<ChatTemplate> {
    if (!source) return nullptr;
    dialect_ = ChatDialect::Of(*source);
    return std::make_unique<ChatTemplate>(*source, vocabulary.bos_text(), vocabulary.eos_text());
  };
  template_ = add(options.template_source ? options.template_source : vocabulary.chat_template());
  if (!options.template_source) tool_template_ = add(vocabulary.chat_template("tool_use"));
  dialect_.tool_format = options.tool_format.value_or(dialect_.tool_format);
}

Status ChatRenderer::Prepare() const { return template_ ? template_->Start() : Status{}; }

Result<std::string> ChatRenderer::Render(const Json& variables) const {
  ChatTemplate* chosen =
      (tool_template_ && UsesTools(variables) ? tool_template_ : template_).get();
  if (chosen == nullptr) {
    return Fail(ErrorCode::kInvalidArgument,
                "This model has no chat template, so it cannot take 'messages'. Send a 'prompt' to "
                "/v1/completions, or start the server with --chat-template.");
  }
  Result<std::string> text = chosen->Render(variables);
  if (text || text.error().code != ErrorCode::kInvalidArgument) return text;
  const auto adapted = dialect_.Adapt(variables);
  return adapted ? chosen->Render(*adapted) : text;
}

}  // namespace kvkeep
