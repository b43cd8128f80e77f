// From a file of text to the tokens that a KV setting is measured on.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "server/llama/vocabulary.h"
#include "server/quality/text.h"

namespace kvkeep {

// UTF-8, of up to 32 MiB. A byte order mark is dropped, and line ends become LF.
Result<std::string> ReadTextFile(const std::filesystem::path& file);

// The first `max_tokens` of `text`, or all that it has. Its tail is not tokenized.
Result<quality::Text> TokenizeText(const Vocabulary& vocabulary, std::string_view text,
                                   int64_t max_tokens);

}  // namespace kvkeep
