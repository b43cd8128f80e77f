#include "server/chat/idle_thread.h"

#include <gtest/gtest.h>

#include <future>

namespace kvkeep {
namespace {

TEST(IdleThreadTest, ATaskWaitsNeitherForAnEndlessOneNorForAnotherTenantsPiece) {
  std::promise<void> release;
  std::promise<void> done;
  IdleThreads threads;
  threads.Of("a").Post([released = release.get_future().share()] {
    released.wait();
    return true;
  });
  threads.Of("b").Post([] { return false; });
  threads.Of("b").Post([&, pieces = 0]() mutable {
    if (++pieces == 3) done.set_value();
    return pieces == 3;
  });
  EXPECT_EQ(done.get_future().wait_for(std::chrono::minutes(2)), std::future_status::ready);
  release.set_value();
}

}  // namespace
}  // namespace kvkeep
