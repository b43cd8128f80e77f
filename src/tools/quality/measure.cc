#include "tools/quality/measure.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "lib/base/files.h"
#include "lib/base/strings.h"
#include "lib/base/units.h"
#include "server/quality/pass.h"
#include "server/text/utf8.h"

namespace kvkeep::quality {
namespace {

constexpr int32_t kDefaultChunks = 4;
constexpr int32_t kDefaultChunkTokens = 1024;
constexpr int32_t kDefaultRetrievalTokens = 4096;
constexpr size_t kMaxTextFileBytes = size_t{32} << 20;
// Tokens this near a cut may differ from those of the whole text.
constexpr int64_t kUnsettledTokens = 64;

// Makes every length fit the model and the text, or says why one that was asked for does not.
Result<Text> PrepareText(const Model& model, std::string_view content, MeasureOptions& options) {
  const int32_t context = model.trained_context();
  if (context < kMinChunkTokens) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("the model's context is {} tokens, but {} are needed", context,
                            kMinChunkTokens));
  }
  auto& [chunks, chunk_tokens] = options.chunking;
  if (const int32_t asked = std::max(chunk_tokens, options.retrieval_tokens); asked > context) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("{} is {}, but the model's context is {} tokens",
                            asked == chunk_tokens ? "--chunk-tokens" : "--retrieval-tokens", asked,
                            context));
  }
  if (options.retrieval_tokens == 0) {
    options.retrieval_tokens = std::min(kDefaultRetrievalTokens, context);
  }
  if (!options.retrieval) options.retrieval_tokens = 0;
  const int64_t length = chunk_tokens > 0 ? chunk_tokens : std::min(kDefaultChunkTokens, context);
  const int64_t wanted = length * (chunks > 0 ? chunks : kDefaultChunks);
  Result<Text> text = TokenizeText(model.vocabulary(), content,
                                   std::max<int64_t>(wanted, options.retrieval_tokens));
  if (!text) return text;

  const int64_t held = std::ssize(text->tokens);
  const int64_t needed = int64_t{std::max(chunks, 1)} * std::max(chunk_tokens, kMinChunkTokens);
  if (held < needed) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("{} has {} tokens, but {} are needed; give a longer --text",
                            options.text_file.empty() ? "the built-in text" : options.text_file,
                            held, needed));
  }
  chunk_tokens = static_cast<int32_t>(std::min(length, held / std::max(chunks, 1)));
  chunks = static_cast<int32_t>(std::min(wanted, held) / chunk_tokens);
  return text;
}

Result<std::vector<std::unique_ptr<Executor>>> CreateExecutors(const Model& model,
                                                               const MeasureOptions& options) {
  std::vector<std::unique_ptr<Executor>> executors;
  int64_t compared_bytes = 0;
  for (const std::string& name : options.settings) {
    auto executor = options.make_executor(name);
    if (!executor) return Fail(executor.error());
    compared_bytes += Pass::Bytes((*executor)->info().layout, options.chunking.chunk_tokens);
    executors.push_back(std::move(*executor));
  }
  // All settings hold a chunk at once, but they retrieve one after another, and f16 is the largest.
  const int64_t kv_bytes =
      std::max(compared_bytes, Pass::Bytes(executors[0]->info().layout, options.retrieval_tokens));
  if (model.weight_bytes() + kv_bytes <= options.memory_bytes) return executors;
  return Fail(ErrorCode::kInvalidArgument,
              fmt::format("the KV would take {}, which does not fit in memory beside the weights; "
                          "try fewer settings, or lower --chunk-tokens or --retrieval-tokens",
                          FormatByteSize(kv_bytes)));
}

}  // namespace

Result<std::string> ReadText(const std::filesystem::path& file) {
  if (file.empty()) return std::string(BuiltinText());
  Result<std::string> content = ReadSmallFile(file, kMaxTextFileBytes);
  if (!content) return content;
  std::string_view rest = WithoutByteOrderMark(*content);
  // A character that is cut short, as by `head -c`, is no sign of another encoding.
  rest = rest.substr(0, WholeCharactersLength(rest));
  if (rest.find('\0') != std::string_view::npos || ToValidUtf8(rest) != rest) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("{} is not UTF-8 text; save it as UTF-8", file.string()));
  }
  std::string text;
  char previous = 0;
  for (const char byte : rest) {
    if (byte != '\n' || previous != '\r') text += byte == '\r' ? '\n' : byte;
    previous = byte;
  }
  return text;
}

Result<Text> TokenizeText(const Vocabulary& vocabulary, std::string_view text, int64_t max_tokens) {
  const int64_t enough = max_tokens + kUnsettledTokens;
  // Six bytes a token is enough for most text; if not, it tries twice as many.
  for (size_t bytes = 6 * enough;; bytes *= 2) {
    const std::string_view head = text.substr(0, WholeCharactersLength(text.substr(0, bytes)));
    Result<std::vector<Token>> tokens = vocabulary.Tokenize(head, /*add_special=*/true);
    if (!tokens) return Fail(tokens.error());
    if (std::ssize(*tokens) < enough && bytes < text.size()) continue;
    tokens->resize(std::min<int64_t>(std::ssize(*tokens), max_tokens));
    const bool begins_with_bos = !tokens->empty() && !vocabulary.bos_text().empty() &&
                                 vocabulary.Piece(tokens->front()) == vocabulary.bos_text();
    return Text{std::move(*tokens), begins_with_bos};
  }
}

Result<Results> MeasureSettings(const Model& model, std::string_view content,
                                MeasureOptions options) {
  const Result<Text> text = PrepareText(model, content, options);
  if (!text) return Fail(text.error());
  const auto tokenize = [&](std::string_view words) {
    return model.vocabulary().Tokenize(words, /*add_special=*/false);
  };
  const Result<Haystack> haystack =
      options.retrieval ? MakeHaystack(*text, options.retrieval_tokens, tokenize) : Haystack();
  if (!haystack) return Fail(haystack.error());
  const auto executors = CreateExecutors(model, options);
  if (!executors) return Fail(executors.error());
  const auto losses = Compare(*executors, *text, options.chunking, options.progress);
  if (!losses) return Fail(losses.error());

  Results results{options.model, options.text_file, options.chunking, options.retrieval_tokens};
  for (size_t index = 0; index < options.settings.size(); ++index) {
    Executor& executor = *(*executors)[index];
    results.settings.push_back({options.settings[index], executor.info().layout, (*losses)[index]});
    if (!options.retrieval) continue;
    const Result<Retrieval> retrieval = Retrieve(executor, *haystack, options.progress);
    if (!retrieval) return Fail(retrieval.error());
    results.settings.back().retrieval = *retrieval;
  }
  return results;
}

}  // namespace kvkeep::quality
