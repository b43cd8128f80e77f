#include "server/chat/tool_formats/tool_format.h"

#include <algorithm>
#include <array>

#include "server/chat/reasoning_format.h"

namespace kvkeep {

std::span<const ToolFormat* const> ToolFormats() {
  static const std::array kFormats = {
      &HarmonyFormat(), &Qwen3XmlFormat(),    &Glm45Format(),      &Glm47Format(),
      &MistralFormat(), &MistralListFormat(), &DeepSeekV3Format(), &DeepSeekV31Format(),
      &Lfm2Format(),    &HermesFormat(),      &Llama3JsonFormat(), &GenericFormat()};
  return kFormats;
}

bool ReplySyntax::IsMark(std::string_view piece) const {
  // Marks of turns also part an answer from the call that follows it.
  if (reasoning_format->IsMark(piece)) {
    return reasoning != Reasoning::kNone || reasoning_format->MarksTurns();
  }
  return tool_format != nullptr && tool_format->IsMark(piece);
}

JsonTypes ReplySyntax::TypesOf(std::string_view tool, std::string_view argument) const {
  using Key = std::pair<std::string_view, std::string_view>;
  const auto key_of = [](const ArgumentType& each) { return Key(each.tool, each.name); };
  const Key key(tool, argument);
  const auto found = std::ranges::lower_bound(argument_types, key, {}, key_of);
  return found != argument_types.end() && key_of(*found) == key ? found->types : kEveryType;
}

void AnswerParser::Append(std::string_view text) {
  for (const char byte : text) {
    if (stop_ == Stop::kNone) Add(byte);
  }
}

void AnswerParser::Add(char byte) {
  Emit(ReplySpan::Kind::kText, {&byte, 1});
  if (syntax_.text_is_json) text_nesting_.Add(byte);
  if (text_nesting_.depth() > kMaxReplyJsonDepth) stop_ = Stop::kTooDeep;
}

// In any format, since a model's vocabulary may have marks that its template does not use.
bool IsReplyMark(std::string_view spelling) {
  const auto sets_off_reasoning = [&](const ReasoningFormat* format) {
    return !format->MarksTurns() && format->IsMark(spelling);
  };
  return std::ranges::any_of(ReasoningFormats(), sets_off_reasoning) ||
         std::ranges::any_of(ToolFormats(), [&](auto* format) { return format->IsMark(spelling); });
}

}  // namespace kvkeep
