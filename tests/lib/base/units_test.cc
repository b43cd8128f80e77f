#include "lib/base/units.h"

#include <gtest/gtest.h>

namespace kvkeep {
namespace {

TEST(ByteSizeTest, ReadsSizesAsPeopleWriteThem) {
  EXPECT_EQ(ParseByteSize("4096").value(), 4096);
  EXPECT_EQ(ParseByteSize("512MiB").value(), 512 << 20);
  EXPECT_EQ(ParseByteSize("512Mi").value(), 512 << 20);
  EXPECT_EQ(ParseByteSize("2GB").value(), 2'000'000'000);
  EXPECT_EQ(ParseByteSize(" 1.5 gib ").value(), 3LL << 29);
  EXPECT_EQ(ParseByteSize("4.1MB").value(), 4'100'000);
  EXPECT_EQ(ParseByteSize("2.01 kB").value(), 2010);
}

TEST(ByteSizeTest, RefusesWhatIsAmbiguousOrNoSize) {
  for (const char* text : {"", "GB", "2G", "-1MB", "1,5GB", "nan", "inf", "1e30", "1 2", "2GBs"}) {
    EXPECT_FALSE(ParseByteSize(text)) << text;
  }
}

TEST(ByteSizeTest, FormatsInBinaryUnits) {
  EXPECT_EQ(FormatByteSize(1023), "1023 B");
  EXPECT_EQ(FormatByteSize(3LL << 29), "1.5 GiB");
}

TEST(DurationTest, ReadsTimesAsPeopleWriteThem) {
  for (const auto& [text, milliseconds] : {std::pair{"250ms", 250},
                                           {"30", 30'000},
                                           {"0.5S", 500},
                                           {" 1.5 min", 90'000},
                                           {"2h", 7'200'000},
                                           {"7d", 604'800'000}}) {
    EXPECT_EQ(ParseDuration(text).value().count(), milliseconds) << text;
  }
  for (const char* text : {"", "0", "-1s", "1h30m", "1y", "nan", "inf", "1e30", "0.1ms"}) {
    EXPECT_FALSE(ParseDuration(text)) << text;
  }
}

}  // namespace
}  // namespace kvkeep
