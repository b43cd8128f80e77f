#include "server/api/any_request.h"

#include <fmt/format.h>

#include <cerrno>
#include <fstream>
#include <nlohmann/json.hpp>
#include <string_view>
#include <system_error>
#include <utility>

#include "lib/base/strings.h"
#include "lib/base/units.h"
#include "lib/json/json.h"
#include "server/api/anthropic/anthropic.h"
#include "server/api/openai/openai.h"
#include "server/generation/prompt.h"
#include "server/http/http_server.h"

namespace kvkeep {
namespace {

bool IsAnthropics(const Field& body) {
  return body["messages"].present() && anthropic::Recognises(body);
}

// Files that were joined have byte order marks in the middle.
bool StandsBetweenObjects(char byte) {
  return std::string_view(" \t\r\n,[]").find(byte) != std::string_view::npos ||
         kByteOrderMark.find(byte) != std::string_view::npos;
}

// Finds where each object ends, and leaves the rest of the syntax to the parser.
class RequestSplitter {
 public:
  // False if the byte cannot stand between objects.
  bool Add(char byte) {
    if (byte == '\n') ++line_;
    if (object_.empty()) {
      first_line_ = line_;
      if (byte != '{') return StandsBetweenObjects(byte);
    }
    object_ += byte;
    if (in_string_ && byte == '\n') depth_ = 0;  // It was cut short.
    if (std::exchange(escaped_, false)) return true;
    escaped_ = in_string_ && byte == '\\';
    if (byte == '"') in_string_ = !in_string_;
    if (!in_string_) depth_ += static_cast<int>(byte == '{') - static_cast<int>(byte == '}');
    return true;
  }

  bool has_ended() const { return depth_ == 0; }
  size_t size() const { return object_.size(); }
  int64_t first_line() const { return first_line_; }
  std::string Take() { return std::exchange(object_, {}); }

 private:
  std::string object_;
  int64_t line_ = 1;
  int64_t first_line_ = 1;
  int64_t depth_ = 0;
  bool in_string_ = false;
  bool escaped_ = false;
};

Status TakeRequest(RequestSplitter& splitter, std::vector<FiledRequest>& requests) {
  return ParseJson(splitter.Take(), "The request").map([&](const Json& object) {
    const auto wrapped = object.find("body");
    const bool is_wrapped = wrapped != object.end() && wrapped->is_object();
    requests.push_back({splitter.first_line(), ToText(is_wrapped ? *wrapped : object)});
  });
}

Status SplitRequests(std::string_view bytes, RequestSplitter& splitter,
                     std::vector<FiledRequest>& requests) {
  const size_t max_body_bytes = HttpLimits().max_body_bytes;
  for (const char byte : bytes) {
    if (!splitter.Add(byte)) {
      return Fail(ErrorCode::kInvalidArgument,
                  "A request must be a JSON object, in a file of plain UTF-8 text.");
    }
    if (splitter.size() > max_body_bytes) {
      return Fail(ErrorCode::kInvalidArgument,
                  fmt::format("The request does not end within the limit of {}.",
                              FormatByteSize(max_body_bytes)));
    }
    if (splitter.size() == 0 || !splitter.has_ended()) continue;
    if (Status taken = TakeRequest(splitter, requests); !taken) return taken;
  }
  return {};
}

Result<TokenizedRequest> ReadPrompts(const Field& body, const PromptBuilder& prompts,
                                     const responses::FindStored& find, int32_t max_tokens) {
  const bool is_response = responses::Recognises(body);
  if (!is_response) {
    if (body["messages"].present() == body["prompt"].present()) {
      body.Reject("must have one of 'messages', 'prompt' and 'input'");
    }
    RejectFields(body, responses::kOwnFields);
  }
  ApiRequest request = ReadSharedFields(body, /*default_max_tokens=*/0, /*max_beams=*/INT32_MAX);
  request.options.max_tokens = max_tokens;
  const auto parse = IsAnthropics(body) ? anthropic::ParseInput : openai::ParseInput;
  const Status parsed =
      is_response ? responses::ParseInput(body, find, request) : parse(body, prompts, request);
  return parsed.and_then([&] { return MakePrompt(std::move(request), prompts); });
}

}  // namespace

Result<TokenizedRequest> ReadAnyRequest(const Field& body, const PromptBuilder& prompts) {
  return ReadPrompts(body, prompts, /*find=*/{}, /*max_tokens=*/1);
}

Result<TokenizedRequest> ReadOnePrompt(const Field& body, const PromptBuilder& prompts,
                                       const responses::FindStored& find) {
  Result<TokenizedRequest> request = ReadPrompts(body, prompts, find, /*max_tokens=*/0);
  if (!request || request->prompts.size() == 1) return request;
  return Fail(ErrorCode::kInvalidArgument, "'prompt' must be one prompt here, not a batch.",
              "prompt");
}

PromptMap MapPrompt(const Field& body, const Vocabulary& vocabulary,
                    std::span<const Token> prompt) {
  PromptMap map(vocabulary, prompt);
  const auto map_chat = IsAnthropics(body) ? anthropic::MapTexts : openai::MapTexts;
  (responses::Recognises(body) ? responses::MapTexts : map_chat)(body, map);
  return map;
}

Result<std::vector<FiledRequest>> ReadRequestFile(const std::filesystem::path& path,
                                                  int64_t max_bytes) {
  std::ifstream file(path, std::ios::binary);
  std::vector<FiledRequest> requests;
  RequestSplitter splitter;
  std::string chunk(size_t{1} << 16, '\0');
  Status status;
  for (int64_t total = 0; file && status;) {
    file.read(chunk.data(), std::ssize(chunk));
    total += file.gcount();
    if (total > max_bytes) {
      return Fail(ErrorCode::kInvalidArgument,
                  fmt::format("{} is larger than the limit of {}", path.string(),
                              FormatByteSize(max_bytes)));
    }
    status = SplitRequests(std::string_view(chunk).substr(0, file.gcount()), splitter, requests);
  }
  if (status && !file.eof()) {
    return Fail(ErrorCode::kIo, fmt::format("cannot read {}: {}", path.string(),
                                            std::generic_category().message(errno)));
  }
  if (status && splitter.size() > 0) status = TakeRequest(splitter, requests);
  if (!status) return Fail(AtLine(path, splitter.first_line(), status.error()));
  if (requests.empty()) return Fail(ErrorCode::kInvalidArgument, path.string() + " has no request");
  return requests;
}

Error AtLine(const std::filesystem::path& path, int64_t line, Error error) {
  error.message = fmt::format("{}, line {}: {}", path.string(), line, error.message);
  return error;
}

}  // namespace kvkeep
