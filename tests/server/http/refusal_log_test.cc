#include "server/http/refusal_log.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <chrono>

namespace kvkeep {
namespace {

TEST(RefusalLogTest, AFloodIsCountedInTheNextMinutesFirstLine) {
  RefusalLog log("POST /a");
  const Error error{ErrorCode::kUnsupported, "secret", "tools[0].input_schema.properties.secret"};
  const Instant start;
  int32_t lines = 0;
  for (int i = 0; i < 100; ++i) lines += log.LineFor(error, start).has_value() ? 1 : 0;
  EXPECT_EQ(lines, RefusalLog::kLinesPerMinute);
  const std::string line = R"(POST /a got 400: "tools[0].input_schema" is not supported)";
  const Instant later = start + std::chrono::minutes(1);
  EXPECT_EQ(log.LineFor(error, later), line + " (90 before it were not logged)");
  EXPECT_EQ(log.LineFor(error, later), line);
}

TEST(RefusalLogTest, ACallersKeyInMetadataIsLeftOut) {
  RefusalLog log("POST /a");
  const Error error{ErrorCode::kInvalidArgument, "secret", "metadata.secret"};
  const std::string line = R"(POST /a got 400: "metadata" is not valid)";
  EXPECT_EQ(log.LineFor(error, Instant()), line);
}

}  // namespace
}  // namespace kvkeep
