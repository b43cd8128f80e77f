#include "server/quality/toy_model.h"

#include <algorithm>
#include <random>
#include <utility>

namespace kvkeep::quality {
namespace {

Layout ToyLayout(const Formats& formats) {
  std::vector<LayerShape> layers(ToyModel::kLayers,
                                 {.kv_heads = 2, .key_dim = 64, .value_dim = 64});
  for (size_t layer = 0; layer < layers.size(); ++layer) {
    layers[layer].format = formats[layer % formats.size()];
  }
  return *Layout::Create(layers);
}

}  // namespace

ToyModel::ToyModel(Options options)
    : options_(std::move(options)),
      info_{.layout = ToyLayout(options_.formats),
            .vocab_size = kVocabSize,
            .max_model_len = 4096,
            .max_step_tokens = 48,
            .max_step_sequences = 1,
            .identity = options_.identity,
            .kv_constants = options_.kv_constants} {}

Result<std::vector<std::span<const float>>> ToyModel::Execute(std::span<const StepSequence> step) {
  const StepSequence& sequence = step.front();
  if (std::ssize(sequence.tokens) > info_.max_step_tokens) {
    return Fail(ErrorCode::kInvalidArgument, "the step is too long");
  }
  if (options_.computed_tokens != nullptr) *options_.computed_tokens += std::ssize(sequence.tokens);
  const auto slot = [&](int32_t position) -> std::byte& {
    return sequence.page_tables[0][position / 16][position % 16];
  };
  int32_t end = sequence.first_position;
  for (const Token token : sequence.tokens) slot(end++) = static_cast<std::byte>(token);
  logits_.clear();
  if (!sequence.wants_logits) return {};
  std::string context;
  for (int32_t position = 0; position < end; ++position) {
    context += static_cast<char>(slot(position));
    if (position >= end - sequence.logit_rows) logits_.push_back(Predict(context));
  }
  return std::vector<std::span<const float>>(logits_.begin(), logits_.end());
}

std::vector<float> ToyModel::Predict(std::string_view context) const {
  context.remove_prefix(std::max<int64_t>(std::ssize(context) - options_.window, 0));
  std::vector<float> logits(kVocabSize);
  const std::string_view last =
      context.substr(std::max<int64_t>(std::ssize(context) - kMatchTokens, 0));
  const size_t next = context.find(last) + last.size();
  if (next < context.size()) logits[context[next]] = kConfidence;
  for (const LayerPlacement& layer : info_.layout.layers()) {
    if (layer.shape.format.keys == KvType::kInt4) logits[0] += 1;
  }
  return logits;
}

std::vector<Token> ByteTokens(std::string_view text) { return {text.begin(), text.end()}; }

Text PeriodicText(int32_t tokens) {
  std::mt19937 random(tokens);
  Text text;
  for (int32_t index = 0; index < tokens; ++index) {
    text.tokens.push_back(index < 50 ? static_cast<Token>('a' + random() % 26)
                                     : text.tokens[index - 50]);
  }
  return text;
}

}  // namespace kvkeep::quality
