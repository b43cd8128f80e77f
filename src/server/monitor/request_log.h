// A line of JSON for each request. Thread-safe. Another thread does the writing, and if that falls
// 8,192 lines behind, the oldest are dropped.
#pragma once

#include <spdlog/async_logger.h>
#include <spdlog/details/thread_pool.h>

#include <filesystem>
#include <memory>

#include "kvkeep/layout.h"
#include "kvkeep/result.h"
#include "server/monitor/request_record.h"

namespace kvkeep {

class RequestLog {
 public:
  // Appends to the file. With `has_store`, each line's tiers include "store".
  static Result<std::unique_ptr<RequestLog>> Open(const std::filesystem::path& file,
                                                  bool has_store);

  void Write(const RequestRecord& record, const Layout& layout) const;

 private:
  RequestLog() = default;

  bool has_store_ = false;
  // The logger does not own its thread, which writes what is left when it is destroyed.
  std::shared_ptr<spdlog::details::thread_pool> thread_;
  std::shared_ptr<spdlog::async_logger> logger_;
};

}  // namespace kvkeep
