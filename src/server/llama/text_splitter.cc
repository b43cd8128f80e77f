#include "server/llama/text_splitter.h"

#include <fmt/format.h>
#include <llama.h>
#include <unicode/bytestream.h>
#include <unicode/normalizer2.h>
#include <unicode/utf8.h>

#include <algorithm>
#include <array>
#include <iterator>
#include <optional>
#include <set>
#include <sstream>
#include <utility>

#include "lib/base/check.h"
#include "server/llama/model_file.h"

namespace kvkeep {
namespace {

constexpr std::string_view kSpaceMark = "\u2581";
// llama.cpp's names for Qwen's pre-tokenizers, which stand behind NFC unless the file denies it.
constexpr std::array<std::string_view, 3> kComposingPreTokenizers = {"qwen2", "qwen35",
                                                                     "deepseek-r1-qwen"};

// They are a string of numbers, because llama.cpp gives out no arrays.
std::set<Token> ListedTokens(const llama_model* model, const char* key) {
  std::string text(std::max(llama_model_meta_val_str(model, key, nullptr, 0), 0) + 1, '\0');
  llama_model_meta_val_str(model, key, text.data(), text.size());
  std::istringstream numbers(text);
  return {std::istream_iterator<Token>(numbers), std::istream_iterator<Token>()};
}

// Some files fail to mark their real control tokens, which is why llama.cpp guesses.
bool IsUsedAsControl(const llama_model* model, Token token, std::string_view spelling) {
  for (const char* role : {"bos", "eos", "eot", "eom"}) {
    const std::string key = fmt::format("tokenizer.ggml.{}_token_id", role);
    if (MetadataValue(model, key) == std::to_string(token)) return true;
  }
  const char* chat_template = llama_model_chat_template(model, /*name=*/nullptr);
  return chat_template != nullptr &&
         std::string_view(chat_template).find(spelling) != std::string_view::npos;
}

Status AppendNfc(std::string_view text, std::string& composed) {
  UErrorCode status = U_ZERO_ERROR;
  const icu::Normalizer2* nfc = icu::Normalizer2::getNFCInstance(status);
  KVKEEP_CHECK(U_SUCCESS(status));
  int32_t combining = 0;
  for (size_t at = 0; at < text.size();) {
    UChar32 character = 0;
    // NOLINTNEXTLINE(bugprone-inc-dec-in-conditions): within ICU's macro.
    U8_NEXT(text, at, text.size(), character);
    combining = character < 0x80 || nfc->hasBoundaryBefore(character) ? 0 : combining + 1;
    if (combining > kMaxCombiningCharacters) {
      return Fail(
          ErrorCode::kInvalidArgument,
          fmt::format("the text has more combining characters in a row than the limit of {}",
                      kMaxCombiningCharacters));
    }
  }
  icu::StringByteSink<std::string> sink(&composed);
  nfc->normalizeUTF8(0, icu::StringPiece(text.data(), static_cast<int32_t>(text.size())), sink,
                     nullptr, status);
  if (U_FAILURE(status)) return Fail(ErrorCode::kInternal, "the text cannot be normalised");
  return {};
}

// Appends each added token of `text`, and calls `between` with the offsets of each part between.
template <typename Between>
Status SplitAtTokens(const AddedTokens& added, std::string_view text,
                     const ReservedTokens& reserved, std::vector<Token>& tokens, Between between) {
  for (size_t at = 0; at < text.size();) {
    const std::optional<AddedTokens::Match> match = added.Find(text, at, reserved);
    if (const size_t end = match ? match->begin : text.size(); end > at) {
      if (Status done = between(at, end); !done) return done;
    }
    if (!match) break;
    tokens.push_back(match->token);
    at = match->end;
  }
  return {};
}

}  // namespace

bool LlamaAddsSpace(const llama_model* model) {
  return llama_vocab_type(llama_model_get_vocab(model)) == LLAMA_VOCAB_TYPE_SPM &&
         MetadataValue(model, "tokenizer.ggml.add_space_prefix") != "false";
}

TextSplitter::TextSplitter(const llama_model* model, bool encoder_is_llamas) {
  const auto normalizer = MetadataValue(model, "tokenizer.kvkeep.normalizer");
  const std::string pre = MetadataValue(model, "tokenizer.ggml.pre").value_or("");
  composes_ =
      normalizer ? normalizer == "NFC" : std::ranges::count(kComposingPreTokenizers, pre) > 0;
  const auto metaspace = MetadataValue(model, "tokenizer.kvkeep.metaspace");
  if (metaspace == "first") {
    prefix_ = Prefix::kMetaspaceFirst;
  } else if (metaspace == "always") {
    prefix_ = Prefix::kMetaspaceAlways;
  } else if (LlamaAddsSpace(model)) {
    prefix_ = Prefix::kNormalizer;
  }
  AddTokens(model, encoder_is_llamas);
}

void TextSplitter::AddTokens(const llama_model* model, bool encoder_is_llamas) {
  constexpr int kAdded =
      LLAMA_TOKEN_ATTR_CONTROL | LLAMA_TOKEN_ATTR_USER_DEFINED | LLAMA_TOKEN_ATTR_UNKNOWN;
  const llama_vocab* vocab = llama_model_get_vocab(model);
  const std::set<Token> lstrip = ListedTokens(model, "tokenizer.kvkeep.lstrip");
  const std::set<Token> rstrip = ListedTokens(model, "tokenizer.kvkeep.rstrip");
  const std::set<Token> single_word = ListedTokens(model, "tokenizer.kvkeep.single_word");
  const std::set<Token> normalized = ListedTokens(model, "tokenizer.kvkeep.normalized");
  marks_spaces_ = llama_vocab_type(vocab) == LLAMA_VOCAB_TYPE_SPM && !normalized.empty() &&
                  !MetadataValue(model, "tokenizer.kvkeep.metaspace");
  for (Token token = 0; token < llama_vocab_n_tokens(vocab); ++token) {
    const int attributes = llama_vocab_get_attr(vocab, token);
    if ((attributes & kAdded) == 0) continue;
    AddedToken added{
        .token = token,
        .spelling = llama_vocab_get_text(vocab, token),
        .lstrip = lstrip.contains(token) || (attributes & LLAMA_TOKEN_ATTR_LSTRIP) != 0,
        // llama.cpp guesses from a model's name, which counts only if the file has no list.
        .rstrip =
            rstrip.empty() ? (attributes & LLAMA_TOKEN_ATTR_RSTRIP) != 0 : rstrip.contains(token),
        .single_word = single_word.contains(token)};
    // llama.cpp adds its guess to the file's own word.
    if ((attributes & LLAMA_TOKEN_ATTR_NORMAL) != 0 &&
        !IsUsedAsControl(model, token, added.spelling)) {
      mistaken_.push_back(token);
      continue;
    }
    if (encoder_is_llamas) all_.Add(added);
    std::string normal = prefix_ == Prefix::kNormalizer ? " " : "";
    if (normalized.contains(token) && Normalize(added.spelling, normal)) {
      added.spelling = std::move(normal);
      added.spares_spaces = marks_spaces_;
      normalized_.Add(std::move(added));
    } else {
      raw_.Add(std::move(added));
    }
  }
}

bool TextSplitter::IsMistakenForControl(Token token) const {
  return std::ranges::binary_search(mistaken_, token);
}

Status TextSplitter::Split(std::string_view text, const ReservedTokens& reserved,
                           const PlainEncoder& encode, std::vector<Token>& tokens) const {
  return SplitAtTokens(raw_, text, reserved, tokens, [&](size_t begin, size_t end) {
    return SplitNormalized(text, begin, end, reserved, encode, tokens);
  });
}

Status TextSplitter::Normalize(std::string_view text, std::string& normal) const {
  if (composes_) return AppendNfc(text, normal);
  for (size_t at = 0; marks_spaces_ && (at = text.find(kSpaceMark)) != std::string_view::npos;) {
    normal.append(text.substr(0, at)).push_back(' ');
    text.remove_prefix(at + kSpaceMark.size());
  }
  normal += text;
  return {};
}

Status TextSplitter::SplitNormalized(std::string_view text, size_t begin, size_t end,
                                     const ReservedTokens& reserved, const PlainEncoder& encode,
                                     std::vector<Token>& tokens) const {
  std::string normal = prefix_ == Prefix::kNormalizer ? " " : "";
  std::vector<size_t> starts;  // Those of `reserved`, in `normal`.
  auto start = std::ranges::lower_bound(reserved.starts, begin);
  for (size_t done = begin; done < end;) {
    const bool has_start = start != reserved.starts.end() && *start < end;
    const size_t next = has_start ? *start++ : end;
    if (Status valid = Normalize(text.substr(done, next - done), normal); !valid) return valid;
    if (has_start) starts.push_back(normal.size());
    done = next;
  }
  return SplitAtTokens(
      normalized_, normal, {reserved.tokens, starts}, tokens, [&](size_t from, size_t to) {
        const std::string_view part = std::string_view(normal).substr(from, to - from);
        return EncodeText(part, /*is_first=*/begin + from == 0, encode, tokens);
      });
}

// llama.cpp cannot be told to pass over every added token, so it is shown none of them whole.
Status TextSplitter::EncodeText(std::string_view text, bool is_first, const PlainEncoder& encode,
                                std::vector<Token>& tokens) const {
  std::string spaced;
  if ((prefix_ == Prefix::kMetaspaceAlways || (prefix_ == Prefix::kMetaspaceFirst && is_first)) &&
      !text.starts_with(' ') && !text.starts_with(kSpaceMark)) {
    text = spaced.append(" ").append(text);
  }
  size_t done = 0;
  for (const size_t cut : all_.CutsWithinSpellings(text)) {
    if (Status encoded = encode(text.substr(done, cut - done), tokens); !encoded) return encoded;
    done = cut;
  }
  return encode(text.substr(done), tokens);
}

}  // namespace kvkeep
