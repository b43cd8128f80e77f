#include "tools/replay/trace.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <boost/unordered/unordered_flat_map.hpp>
#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <string>
#include <system_error>
#include <utility>

#include "lib/base/strings.h"
#include "tools/replay/trace_line.h"

namespace kvkeep {
namespace {

constexpr int32_t kMooncakeBlockTokens = 512;
constexpr int32_t kMaxInferredBlockTokens = 1 << 16;
constexpr double kMaxTraceSeconds = 100 * 365.25 * 86400;  // Well within what an Instant holds.
constexpr TraceBlock kNoTraceBlock = UINT32_MAX;

// With or without an id for the part-filled block.
bool FitsBlockSize(const TraceRequest& request, int64_t block_tokens) {
  return std::abs(std::ssize(request.blocks) * block_tokens - request.input_tokens) < block_tokens;
}

// Of the sizes that fit most requests, the best. Mooncake's wins a tie.
std::optional<int32_t> InferBlockTokens(const std::vector<TraceRequest>& requests) {
  const auto fitting = [&](int32_t size) {
    return std::ranges::count_if(requests, [&](const auto& r) { return FitsBlockSize(r, size); });
  };
  std::pair best(kMooncakeBlockTokens, fitting(kMooncakeBlockTokens));
  for (int32_t size = kMaxInferredBlockTokens; size > 0; size /= 2) {
    if (const auto count = fitting(size); count > best.second) best = {size, count};
  }
  return best.second * 10 >= std::ssize(requests) * 9 ? std::optional(best.first) : std::nullopt;
}

// Lines that end with LF, CRLF or CR.
class BoundedLines {
 public:
  explicit BoundedLines(std::istream& input) : input_(input) {}

  // False at the end of the input, or at a fault in it. Gives up soon after the line is too long.
  bool Next(std::string& line) {
    for (line.clear(); line.size() <= kMaxTraceLineBytes;) {
      if (rest_.empty()) {
        input_.read(piece_.data(), std::ssize(piece_));
        rest_ = {piece_.data(), static_cast<size_t>(input_.gcount())};
        if (rest_.empty()) return !line.empty() && !input_.bad();
      }
      if (std::exchange(after_cr_, false) && rest_.starts_with('\n')) rest_.remove_prefix(1);
      const std::string_view to_lf = rest_.substr(0, rest_.find('\n'));
      const std::string_view text = to_lf.substr(0, to_lf.find('\r'));
      line += text;
      rest_.remove_prefix(text.size());
      if (rest_.empty()) continue;
      after_cr_ = rest_.starts_with('\r');
      rest_.remove_prefix(1);
      break;
    }
    return true;
  }

 private:
  std::istream& input_;
  std::array<char, 4096> piece_{};
  std::string_view rest_;  // Of `piece_`.
  bool after_cr_ = false;
};

class TraceBuilder {
 public:
  Status Add(const TraceLine& line) {
    if (from_request_log_.value_or(line.from_request_log) != line.from_request_log) {
      return Fail(ErrorCode::kInvalidArgument, "is in another format than the lines before it");
    }
    from_request_log_ = line.from_request_log;
    if (line.prompts.empty()) {
      ++trace_.skipped_lines;
      return {};
    }
    if (!trace_.requests.empty() && line.block_tokens != trace_.block_tokens) {
      return Fail(ErrorCode::kInvalidArgument,
                  fmt::format("has blocks of {} tokens, but those before it have {}: split the log",
                              line.block_tokens, trace_.block_tokens));
    }
    trace_.block_tokens = line.block_tokens;
    const bool agrees = trace_.requests.empty() || line.block_bytes == trace_.block_bytes;
    trace_.block_bytes = agrees ? line.block_bytes : 0;
    for (const TraceLine::Prompt& prompt : line.prompts) {
      trace_.requests.push_back({.arrival_seconds = line.seconds,
                                 .input_tokens = prompt.input_tokens,
                                 .output_tokens = prompt.output_tokens,
                                 .blocks = Number(prompt.ids),
                                 .ending = line.ending,
                                 .priority = line.priority,
                                 .recorded_ttft_seconds = line.ttft_seconds});
    }
    return {};
  }

  Result<Trace> Finish(int32_t block_tokens) && {
    std::vector<TraceRequest>& requests = trace_.requests;
    if (requests.empty()) {
      return Fail(ErrorCode::kInvalidArgument,
                  trace_.skipped_lines == 0
                      ? "has no requests"
                      : "has no block ids: an older kvkeep wrote this request log, or none of its "
                        "requests reached the KV cache");
    }
    if (Status sized = SetBlockTokens(block_tokens); !sized) return Fail(sized.error());
    // A log's lines are written as requests end.
    if (*from_request_log_) std::ranges::stable_sort(requests, {}, &TraceRequest::arrival_seconds);
    const double first =
        std::ranges::min_element(requests, {}, &TraceRequest::arrival_seconds)->arrival_seconds;
    for (TraceRequest& request : requests) {
      request.arrival_seconds -= first;
      if (request.arrival_seconds <= kMaxTraceSeconds) continue;
      return Fail(ErrorCode::kInvalidArgument,
                  "lasts over 100 years: a 'timestamp' must be in milliseconds");
    }
    trace_.from_request_log = *from_request_log_;
    trace_.num_blocks = numbers_.size();
    return std::move(trace_);
  }

 private:
  // Some traces hash each block's tokens alone, so an id counts together with all before it.
  std::vector<TraceBlock> Number(const std::vector<uint64_t>& ids) {
    std::vector<TraceBlock> blocks;
    blocks.reserve(ids.size());
    for (const uint64_t id : ids) {
      const TraceBlock parent = blocks.empty() ? kNoTraceBlock : blocks.back();
      blocks.push_back(numbers_.try_emplace({parent, id}, numbers_.size()).first->second);
    }
    return blocks;
  }

  Status SetBlockTokens(int32_t given) {
    if (*from_request_log_) {
      if (given == 0 || given == trace_.block_tokens) return {};
      return Fail(ErrorCode::kInvalidArgument,
                  fmt::format("has blocks of {} tokens, not {}", trace_.block_tokens, given));
    }
    trace_.block_tokens = given > 0 ? given : InferBlockTokens(trace_.requests).value_or(0);
    if (trace_.block_tokens > 0) return {};
    return Fail(ErrorCode::kInvalidArgument,
                "has lengths and counts of 'hash_ids' that fit no one block size: give the tokens "
                "in a block with --block-size");
  }

  Trace trace_;
  std::optional<bool> from_request_log_;
  boost::unordered_flat_map<std::pair<TraceBlock, uint64_t>, TraceBlock> numbers_;
};

}  // namespace

Token TokenAt(const Trace& trace, const TraceRequest& request, int32_t position) {
  const size_t block = position / trace.block_tokens;
  if (block < request.blocks.size()) return static_cast<Token>(request.blocks[block]);
  return static_cast<Token>(trace.num_blocks + (&request - trace.requests.data()));
}

std::vector<Token> FirstTokens(const Trace& trace, const TraceRequest& request, int32_t count) {
  std::vector<Token> tokens;
  tokens.reserve(count);
  while (std::ssize(tokens) < count) {
    const auto position = static_cast<int32_t>(tokens.size());
    tokens.insert(tokens.end(), std::min(trace.block_tokens, count - position),
                  TokenAt(trace, request, position));
  }
  return tokens;
}

int32_t EndOfFullBlocks(const Trace& trace, const TraceRequest& request) {
  const int64_t blocks =
      std::min<int64_t>(request.input_tokens / trace.block_tokens, std::ssize(request.blocks));
  return static_cast<int32_t>(blocks * trace.block_tokens);
}

Result<Trace> ReadTrace(std::istream& lines, std::string_view name, int32_t block_tokens) {
  const auto blame = [&](std::string_view place, std::string_view problem) {
    return Fail(ErrorCode::kInvalidArgument, fmt::format("{}{} {}", name, place, problem));
  };
  TraceBuilder builder;
  std::string line;
  BoundedLines reader(lines);
  for (int64_t number = 1; reader.Next(line); ++number) {
    if (line.size() > kMaxTraceLineBytes) {
      return blame(fmt::format(": line {}", number),
                   fmt::format("is longer than the limit of {} bytes", kMaxTraceLineBytes));
    }
    const std::string_view text = WithoutByteOrderMark(line);
    if (Trim(text).empty()) continue;
    const Status added =
        ParseTraceLine(text).and_then([&](const TraceLine& line) { return builder.Add(line); });
    if (!added) return blame(fmt::format(": line {}", number), added.error().message);
  }
  if (lines.bad()) return Fail(ErrorCode::kIo, fmt::format("cannot read {}", name));
  Result<Trace> trace = std::move(builder).Finish(block_tokens);
  if (!trace) return blame("", trace.error().message);
  return trace;
}

Result<Trace> ReadTrace(const std::filesystem::path& file, int32_t block_tokens) {
  std::ifstream lines(file, std::ios::binary);
  if (!lines) {
    return Fail(ErrorCode::kIo, fmt::format("cannot read {}: {}", file.string(),
                                            std::generic_category().message(errno)));
  }
  return ReadTrace(lines, file.string(), block_tokens);
}

}  // namespace kvkeep
