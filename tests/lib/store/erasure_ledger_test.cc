#include "lib/store/erasure_ledger.h"

#include <gtest/gtest.h>

#include <chrono>
#include <cstdint>
#include <thread>
#include <vector>

#include "support/temp_dir.h"

namespace kvkeep {
namespace {

TEST(ErasureLedger, KeepsTheGarbageOfAllThatWriteAtOnce) {
  const TempDir folder;
  Keyring keyring({}, {}, Keyring::Reach::kLocal, std::chrono::steady_clock::now, {});
  std::vector<std::jthread> writers;
  writers.reserve(4);
  for (uint8_t writer = 0; writer < 4; ++writer) {
    writers.emplace_back([&, writer] {
      const ErasureLedger ledger(folder.path(), keyring);
      for (uint8_t i = 0; i < 10; ++i) {
        EXPECT_TRUE(ledger.UpdateGarbage("store", {}, {OwnerTag{writer, i}}));
      }
    });
  }
  writers.clear();
  EXPECT_EQ(ErasureLedger(folder.path(), keyring).LoadGarbage("store").size(), 40);
}

}  // namespace
}  // namespace kvkeep
