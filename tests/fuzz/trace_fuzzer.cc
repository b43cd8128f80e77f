// The records of requests that the tools read: traces and request logs, and runs of `kvkeep bench`.
#include <algorithm>
#include <array>
#include <sstream>
#include <string>
#include <utility>

#include "fuzz/fuzz.h"
#include "tools/bench/report.h"
#include "tools/bench/run_file.h"
#include "tools/replay/hit_rates.h"
#include "tools/replay/trace.h"

namespace kvkeep {
namespace {

Result<Trace> Read(const std::string& text, int32_t block_tokens) {
  std::istringstream lines(text);
  return ReadTrace(lines, "trace", block_tokens);
}

void CheckTrace(const Trace& trace, int64_t capacity_blocks) {
  KVKEEP_CHECK(trace.block_tokens > 0 && !trace.requests.empty());
  size_t num_blocks = 0;
  for (const TraceRequest& request : trace.requests) {
    KVKEEP_CHECK(request.arrival_seconds >= 0);
    KVKEEP_CHECK(request.input_tokens >= 0 && request.output_tokens >= 0);
    for (const TraceBlock block : request.blocks)
      num_blocks = std::max<size_t>(num_blocks, block + 1);
  }
  KVKEEP_CHECK(num_blocks == trace.num_blocks);

  constexpr std::array kPolicies = {ReplayPolicy::kLru, ReplayPolicy::kDefault,
                                    ReplayPolicy::kOptimal};
  const HitRates rates = ReplayHitRates(
      trace, kPolicies, std::array<ByTier, 2>{{{capacity_blocks}, {capacity_blocks, 2, 3}}});
  KVKEEP_CHECK(rates.unlimited_hit_tokens <= rates.input_tokens);
  for (const HitRate& rate : rates.results) {
    KVKEEP_CHECK(rate.hit_tokens >= 0 && rate.hit_tokens <= rates.unlimited_hit_tokens);
    KVKEEP_CHECK(capacity_blocks < num_blocks || rate.hit_tokens == rates.unlimited_hit_tokens);
  }
}

// A file that is accepted can be saved and read again, and its words stay text on the page.
void CheckRun(bench::Run run) {
  KVKEEP_CHECK(bench::ParseRun(bench::ToJson(run)));
  KVKEEP_CHECK(!bench::RenderText({&run, 1}).empty());
  run.label += "<marquee>";
  run.model += "<marquee>";
  KVKEEP_CHECK(bench::RenderHtml({&run, 1}).find("<marquee>") == std::string::npos);
}

}  // namespace

void Fuzz(std::string_view input) {
  if (input.find("kvkeep-bench") != std::string_view::npos) {
    if (Result<bench::Run> run = bench::ParseRun(input)) CheckRun(std::move(*run));
    return;
  }
  std::minstd_rand random = RandomFor(input);
  const int32_t block_tokens = random() % 2 == 0 ? 0 : 16;
  std::string text(input);
  const Result<Trace> trace = Read(text, block_tokens);
  if (trace) CheckTrace(*trace, 1 + random() % 8);

  // Any line end will do.
  std::ranges::replace(text, '\n', '\r');
  const Result<Trace> again = Read(text, block_tokens);
  KVKEEP_CHECK(again.has_value() == trace.has_value());
  KVKEEP_CHECK(!trace || again->requests.size() == trace->requests.size());
}

}  // namespace kvkeep
