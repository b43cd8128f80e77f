// Turns plain text, or a chat, into a prompt's tokens. It borrows the vocabulary and owns the
// model's chat template, which its copies share. Safe to use from any thread; calls block.
#pragma once

#include <cstdint>
#include <memory>
#include <stop_token>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "kvkeep/result.h"
#include "kvkeep/token.h"
#include "lib/json/json.h"
#include "server/chat/chat_renderer.h"
#include "server/llama/vocabulary.h"
#include "server/text/word_tokenizer.h"

namespace kvkeep {

class PromptBuilder {
 public:
  PromptBuilder(const Vocabulary& vocabulary, int32_t max_model_len, const ChatOptions& chat = {});

  // A copy that gives the same tokens, sooner for words that have passed through `memo` before.
  PromptBuilder WithMemo(std::shared_ptr<WordMemo> memo) const;

  const Vocabulary& vocabulary() const { return vocabulary_; }
  const ChatRenderer& chat() const { return *chat_; }
  void set_max_model_len(int32_t tokens) { max_model_len_ = tokens; }
  // Whether the model has recurrent layers, so that a chat's prompt needs its resume points.
  bool model_has_state() const { return model_has_state_; }
  void set_model_has_state(bool has_state) { model_has_state_ = has_state; }
  // Rendering and tokenising fail soon after it is requested.
  void set_stop(std::stop_token stop) { stop_ = std::move(stop); }

  // Whatever spells a control token is that token.
  Result<std::vector<Token>> FromText(std::string_view text, bool add_special) const;
  // Only what the template wrote is.
  Result<std::vector<Token>> FromRendered(const RenderedChat& chat, bool add_special) const;

  // `variables` are the template's, and each of its `messages` has a string as `content`.
  // The text ends with `prefill`, which counts as an assistant's.
  Result<RenderedChat> RenderChat(const Json& variables, std::string_view prefill = {}) const;

  // Refuses a prompt that leaves no room for a reply.
  Status CheckLength(int64_t tokens) const;

 private:
  // Refuses, without the cost of tokenising it, a text so long that it cannot fit in the context.
  Status CheckTextSize(int64_t bytes) const;

  const Vocabulary& vocabulary_;
  const WordTokenizer tokenizer_;
  std::shared_ptr<WordMemo> memo_;  // May be null.
  std::stop_token stop_;
  int32_t max_model_len_;
  bool model_has_state_ = false;
  int64_t longest_piece_bytes_ = 1;
  std::shared_ptr<const ChatRenderer> chat_;
};

}  // namespace kvkeep
