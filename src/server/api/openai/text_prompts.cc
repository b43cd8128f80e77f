#include "server/api/openai/text_prompts.h"

#include <vector>

#include "server/api/generation_fields.h"
#include "server/api/unsupported_parameters.h"

namespace kvkeep {
namespace {

constexpr size_t kMaxPrompts = 256;

// `prompt` is a text or a list of token ids, or a list of those.
std::vector<Field> SplitBatch(const Field& prompt) {
  const bool batch = prompt.is_array() && prompt.ArraySize() > 0 &&
                     (prompt[0].is_string() || prompt[0].is_array());
  if (!batch) return {prompt};
  std::vector<Field> prompts;
  const size_t size = prompt.ArraySize(kMaxPrompts);
  prompts.reserve(size);
  for (size_t i = 0; i < size; ++i) prompts.push_back(prompt[i]);
  return prompts;
}

Result<std::vector<Token>> ReadPrompt(const PromptBuilder& prompts, const Field& prompt,
                                      bool add_special) {
  if (prompt.is_string()) return prompts.FromText(*prompt.String(), add_special);
  if (!prompt.Required().is_array()) prompt.Reject("must be a string or an array of token ids");
  std::vector<Token> tokens(prompt.ArraySize());
  if (Status fits = prompts.CheckLength(std::ssize(tokens)); !fits) return Fail(fits.error());
  for (size_t i = 0; i < tokens.size(); ++i) {
    tokens[i] = prompt[i].Required().Integer(0, prompts.vocabulary().size() - 1).value_or(0);
  }
  return tokens;
}

}  // namespace

Status AddTextPrompts(const Field& body, const PromptBuilder& prompts, GenerationRequest& request) {
  RejectChatParameters(body);
  const bool add_special = body["add_special_tokens"].Bool().value_or(true);
  for (const Field& prompt : SplitBatch(body["prompt"])) {
    if (!body.status()) break;
    Status added = AddPrompt(ReadPrompt(prompts, prompt, add_special), "prompt", prompts, request);
    if (!added && body.status()) return added;
  }
  return body.status();
}

}  // namespace kvkeep
