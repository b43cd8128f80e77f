// Usage: PROGRAM [--large] [PART OF A NAME]
#include <cstdio>
#include <string_view>

#include "check.h"

int main(int argc, char** argv) {
  using namespace kvkeep::cuda;  // NOLINT(google-build-using-namespace)
  bool large = false;
  std::string_view filter;
  for (const std::string_view argument : std::span(argv + 1, argc - 1)) {
    large = large || argument == "--large";
    if (argument != "--large") filter = argument;
  }
  if (SkipsForLackOfGpu()) return kSkipped;

  int ran = 0;
  for (const std::vector<Check>& checks : {ArenaChecks(), KernelChecks()}) {
    for (const Check& check : checks) {
      if ((check.large && !large) || check.name.find(filter) == std::string::npos) continue;
      const int failed_before = failed_expectations;
      check.run();
      ++ran;
      std::printf("%-6s %s\n", failed_expectations > failed_before ? "FAILED" : "ok",
                  check.name.c_str());
      std::fflush(stdout);
    }
  }
  std::printf("%d checks, %d failed expectations\n", ran, failed_expectations);
  return ran > 0 && failed_expectations == 0 ? 0 : 1;
}
