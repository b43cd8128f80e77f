#include "tools/bench/run_file.h"

#include <gmock/gmock.h>

#include <fstream>
#include <sstream>

namespace kvkeep::bench {
namespace {

using ::testing::HasSubstr;

// Users keep files like this one, so it must stay readable.
std::string Version1() {
  std::ostringstream text;
  text << std::ifstream(KVKEEP_SAVED_RUN).rdbuf();
  return text.str();
}

std::string Edited(std::string_view from, std::string_view to) {
  std::string text = Version1();
  return text.replace(text.find(from), from.size(), to);
}

std::string Complaint(std::string_view json) {
  const Result<Run> run = ParseRun(json);
  return run ? "accepted" : run.error().message;
}

TEST(RunFile, AStoredRunIsReadAndWrittenBackUnchanged) {
  const bench::Run run = ReadRun(KVKEEP_SAVED_RUN).value();
  EXPECT_EQ(run.workload.kind, WorkloadKind::kRag);
  EXPECT_EQ(run.steps.at(0).summary.ttft_ms.warm.count, 1);
  EXPECT_EQ(ToJson(run), Version1());
}

TEST(RunFile, AByteOrderMarkAndUnknownFieldsChangeNothing) {
  EXPECT_EQ(ToJson(ParseRun("\xEF\xBB\xBF" + Edited("{", "{\r\n\"new\": [1],")).value()),
            Version1());
}

TEST(RunFile, AFaultIsNamed) {
  EXPECT_THAT(Complaint(Edited("\"version\": 1", "\"version\": 2")),
              HasSubstr(".version is not 1"));
  EXPECT_THAT(Complaint(Edited("\"count\"", "\"n\"")),
              HasSubstr(".steps[0].summary.failures[0].count is missing"));
  EXPECT_THAT(Complaint(Edited("\"rag\"", "\"new\"")), HasSubstr(".workload.kind has an unknown"));
  EXPECT_THAT(Complaint(Edited("\"turns\": 4", "\"turns\": 1e12")), HasSubstr("out of range"));
  EXPECT_THAT(Complaint(Edited("\"steps\": [", "\"steps\": [], \"x\": [")), HasSubstr("is empty"));
  EXPECT_THAT(Complaint(Version1().substr(0, 200)), HasSubstr("not UTF-8 JSON"));
  EXPECT_THAT(Complaint(std::string(100'000, '[') + std::string(100'000, ']')),
              HasSubstr("not a run saved by kvkeep bench"));
}

}  // namespace
}  // namespace kvkeep::bench
