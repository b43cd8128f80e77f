#include "server/chat/prompt_builder.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

namespace kvkeep {
namespace {

// Text up to this size is quick to tokenise, so its refusal can give the exact count.
constexpr int64_t kAlwaysCountedBytes = 256 << 10;

// Clients know an overflow by its words, and then shorten their history. Anthropic's read both
// counts from the first sentence. LiteLLM looks for the second, on whichever route.
Status TooLong(int32_t max_model_len, int64_t prompt_tokens, std::string_view remark = {}) {
  return Fail(ErrorCode::kContextLengthExceeded,
              fmt::format("prompt is too long: {} tokens > {} maximum. This model's maximum "
                          "context length is {} tokens, and a reply needs one of them.{}",
                          prompt_tokens, max_model_len - 1, max_model_len, remark));
}

}  // namespace

PromptBuilder::PromptBuilder(const Vocabulary& vocabulary, int32_t max_model_len,
                             const ChatOptions& chat)
    : vocabulary_(vocabulary),
      tokenizer_(vocabulary),
      max_model_len_(max_model_len),
      chat_(std::make_shared<ChatRenderer>(vocabulary, chat)) {
  for (Token token = 0; token < vocabulary.size(); ++token) {
    longest_piece_bytes_ = std::max(longest_piece_bytes_, std::ssize(vocabulary.Piece(token)));
  }
}

PromptBuilder PromptBuilder::WithMemo(std::shared_ptr<WordMemo> memo) const {
  PromptBuilder copy = *this;
  copy.memo_ = std::move(memo);
  return copy;
}

Result<std::vector<Token>> PromptBuilder::FromText(std::string_view text, bool add_special) const {
  return CheckTextSize(std::ssize(text)).and_then([&] {
    return tokenizer_.Tokenize(text, add_special, memo_.get(), {}, stop_);
  });
}

Result<std::vector<Token>> PromptBuilder::FromRendered(const RenderedChat& chat,
                                                       bool add_special) const {
  return CheckTextSize(std::ssize(chat.text)).and_then([&] {
    return tokenizer_.Tokenize(chat.text, add_special, memo_.get(),
                               {chat_->reserved_tokens(), chat.token_starts}, stop_);
  });
}

Result<RenderedChat> PromptBuilder::RenderChat(const Json& variables,
                                               std::string_view prefill) const {
  // Checked first, so that a chat which cannot fit never costs a worker the time to render it.
  int64_t text_bytes = std::ssize(prefill);
  for (const auto& message : variables["messages"]) {
    text_bytes += std::ssize(message["content"].get_ref<const std::string&>());
  }
  return CheckTextSize(text_bytes)
      .and_then([&] {
        if (prefill.empty()) return chat_->Render(variables, stop_);
        Json prefilled = variables;
        prefilled[kPrefillVariable] = prefill;
        return chat_->Render(prefilled, stop_);
      })
      .map_error([](Error error) {
        error.field = "messages";
        return error;
      });
}

Status PromptBuilder::CheckTextSize(int64_t bytes) const {
  // No token is longer than the longest piece, so this never refuses a text that fits.
  const int64_t fewest_tokens = bytes / longest_piece_bytes_;
  if (bytes <= kAlwaysCountedBytes || fewest_tokens < max_model_len_) return {};
  return TooLong(max_model_len_, fewest_tokens, " The prompt's count is a lower bound.");
}

Status PromptBuilder::CheckLength(int64_t tokens) const {
  return tokens < max_model_len_ ? Status{} : TooLong(max_model_len_, tokens);
}

}  // namespace kvkeep
