// A line of JSON for each request. Thread-safe. Another thread does the writing, and if that falls
// 8,192 lines behind, the oldest are dropped.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>

#include "kvkeep/result.h"
#include "server/monitor/request_record.h"

namespace kvkeep {

class RequestLog {
 public:
  // Appends to the file.
  static Result<std::unique_ptr<RequestLog>> Open(const std::filesystem::path& file,
                                                  int32_t block_tokens);
  ~RequestLog();

  void Write(const RequestRecord& record) const;

 private:
  struct Writer;

  explicit RequestLog(std::unique_ptr<Writer> writer);

  std::unique_ptr<Writer> writer_;
};

}  // namespace kvkeep
