// Bodies that came by no API's own route, from those who want a prompt and no reply: explain, warm
// and `kvkeep lint`. Their shape tells their API.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "kvkeep/result.h"
#include "server/api/prompt_map.h"
#include "server/api/responses/responses.h"
#include "server/chat/prompt_builder.h"
#include "server/generation/request.h"

namespace kvkeep {

// The prompts are those that the body's own route would compute. `max_tokens` is 1.
Result<TokenizedRequest> ReadAnyRequest(const Field& body, const PromptBuilder& prompts);
// The same, but only to be warmed or explained: `max_tokens` is 0, and it refuses a batch.
Result<TokenizedRequest> ReadOnePrompt(const Field& body, const PromptBuilder& prompts,
                                       const responses::FindStored& find = {});

// For a body that ReadOnePrompt has made `prompt` of.
PromptMap MapPrompt(const Field& body, const Vocabulary& vocabulary, std::span<const Token> prompt);

struct FiledRequest {
  int64_t line = 0;  // Where it begins, from 1.
  std::string body;  // An object, which ParseJson accepts.
};

// Reads JSON objects, one after another or in an array. Each may take one line or many, and may be
// wrapped as the `body` of a line of a batch file. A file with no request, or over `max_bytes`, is
// an error. Pipes work too.
Result<std::vector<FiledRequest>> ReadRequestFile(const std::filesystem::path& path,
                                                  int64_t max_bytes);

// The error, with the file and the line ahead of its message.
Error AtLine(const std::filesystem::path& path, int64_t line, Error error);

}  // namespace kvkeep
