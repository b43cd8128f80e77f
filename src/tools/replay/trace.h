// A trace of requests: when each came, how long it was, and which prefixes they share. It is read
// from JSON lines in Mooncake's format, or from the request log of `kvkeep serve`. Plain values.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <istream>
#include <optional>
#include <string_view>
#include <vector>

#include "kvkeep/reply_ending.h"
#include "kvkeep/result.h"
#include "kvkeep/token.h"

namespace kvkeep {

inline constexpr size_t kMaxTraceLineBytes = size_t{64} << 20;

// Stands for a block and everything before it. Dense from zero, in order of first appearance.
using TraceBlock = uint32_t;

struct TraceRequest {
  double arrival_seconds = 0;  // After the earliest request.
  int32_t input_tokens = 0;
  int32_t output_tokens = 0;
  // Block i is positions [i, i + 1) * block_tokens. In Mooncake's format they end with the prompt's
  // part-filled block. A request log has only full blocks, and goes on into the reply.
  std::vector<TraceBlock> blocks;

  ReplyEnding ending = ReplyEnding::kUnknown;

  // Only a request log has these.
  int32_t priority = 0;
  std::optional<double> recorded_ttft_seconds;
};

struct Trace {
  int32_t block_tokens = 0;
  int64_t block_bytes = 0;  // If it is a request log whose lines all state the same.
  bool from_request_log = false;
  size_t num_blocks = 0;  // Distinct ones.
  // Never empty. A request log's are in order of arrival, and others in the order of their file.
  std::vector<TraceRequest> requests;
  // Of a request log: lines without block ids, and requests that never reached the KV cache.
  int64_t skipped_lines = 0;
};

// Tokens that share what the trace says is shared: each of a block's is the block's number, and
// past its blocks a request's are its own. `request` is one of `trace.requests`.
Token TokenAt(const Trace& trace, const TraceRequest& request, int32_t position);
std::vector<Token> FirstTokens(const Trace& trace, const TraceRequest& request, int32_t count);

// Where the prompt's last full block ends. A trace cannot show that a later prompt shares any more.
int32_t EndOfFullBlocks(const Trace& trace, const TraceRequest& request);

// With `block_tokens` of 0, the size is what a request log states, or the power of two that fits
// the lengths. An error names the line.
Result<Trace> ReadTrace(const std::filesystem::path& file, int32_t block_tokens = 0);
Result<Trace> ReadTrace(std::istream& lines, std::string_view name, int32_t block_tokens = 0);

}  // namespace kvkeep
