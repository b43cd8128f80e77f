#include "server/monitor/request_log.h"

#include <spdlog/async.h>
#include <spdlog/sinks/basic_file_sink.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <nlohmann/json.hpp>

#include "lib/json/json.h"

namespace kvkeep {
namespace {

constexpr int kFormatVersion = 1;
constexpr size_t kMaxUnwrittenLines = 8192;

Json ToJson(std::optional<Seconds> time) {
  return time ? Json(std::round(time->count() * 1e6) / 1e6) : Json();
}

Json CachedByTier(const RequestRecord& record, bool has_store) {
  Json tiers = {{"response", 0}, {"pool", 0}, {"ram", 0}, {"disk", 0}, {"remote", 0}};
  if (has_store) tiers["store"] = 0;
  int64_t rest = record.cached_tokens;
  for (const auto& [tier, tokens] : record.restored_tokens) {
    tiers[tier] = tokens;
    rest -= tokens;
  }
  tiers[record.from_response_cache ? "response" : "pool"] = rest;
  return tiers;
}

Json PromptsOf(const RequestRecord& record) {
  Json prompts = Json::array();
  for (const RequestRecord::Prompt& prompt : record.prompts) {
    prompts.push_back({{"prompt_tokens", prompt.prompt_tokens},
                       {"completion_tokens", prompt.completion_tokens},
                       {"block_ids", prompt.block_ids}});
  }
  return prompts;
}

}  // namespace

Result<std::unique_ptr<RequestLog>> RequestLog::Open(const std::filesystem::path& file,
                                                     bool has_store) {
  std::unique_ptr<RequestLog> log(new RequestLog);
  log->has_store_ = has_store;
  log->thread_ = std::make_shared<spdlog::details::thread_pool>(kMaxUnwrittenLines, 1);
  try {
    log->logger_ = std::make_shared<spdlog::async_logger>(
        "requests", std::make_shared<spdlog::sinks::basic_file_sink_st>(file), log->thread_,
        spdlog::async_overflow_policy::overrun_oldest);
  } catch (const spdlog::spdlog_ex& error) {
    return Fail(ErrorCode::kIo, error.what());
  }
  log->logger_->set_pattern("%v");
  log->logger_->flush_on(spdlog::level::info);
  return log;
}

void RequestLog::Write(const RequestRecord& record, const Layout& layout) const {
  const Seconds now = std::chrono::system_clock::now().time_since_epoch();
  logger_->info(
      ToText({{"version", kFormatVersion},
              {"received_at", ToJson(now - record.ended_after)},
              {"id", record.id},
              {"route", record.route},
              {"tenant", record.tenant},
              {"priority", record.priority},
              // The reasons are in order of gravity, and the gravest stands for all choices.
              {"finish_reason", NameOf(std::ranges::max(record.reasons))},
              {"ends_in_tool_call", record.ends_in_call},
              {"prompt_tokens", record.prompt_tokens},
              {"cached_tokens", record.cached_tokens},
              {"cached_tokens_by_tier", CachedByTier(record, has_store_)},
              {"completion_tokens", record.completion_tokens},
              {"preemptions", record.preemptions},
              {"queue_seconds", ToJson(record.admitted_after)},
              {"ttft_seconds", ToJson(record.first_token_after)},
              {"total_seconds", ToJson(record.ended_after)},
              {"block_size", layout.block_tokens()},
              // Checkpoints take room as well, so no count of blocks follows from a size.
              {"block_bytes", layout.has_state() ? Json() : Json(layout.RowBytes())},
              {"prompts", PromptsOf(record)}}));
}

}  // namespace kvkeep
