#include "server/generation/response_store.h"

#include <gtest/gtest.h>

#include <chrono>
#include <string>

namespace kvkeep {
namespace {

// A tenant has room for three responses, each of which lasts ten seconds.
class ResponseStoreTest : public testing::Test {
 protected:
  void Add(const std::string& id, const std::string& previous_id = "") {
    AddFrom(Arrive(), id, previous_id);
  }

  ResponseStore::Origin Arrive() { return {"a", epoch_, now_ += std::chrono::milliseconds(1)}; }

  void AddFrom(const ResponseStore::Origin& origin, const std::string& id,
               const std::string& previous_id = "") {
    store_.Add(origin, {.id = id, .previous_id = previous_id, .input = std::string(9000, 'x')},
               now_);
  }

  // The ids from 1 to 9 that it has.
  std::string Stored() {
    std::string ids;
    for (char id = '1'; id <= '9'; ++id) {
      if (store_.Find("a", std::string(1, id), now_) != nullptr) ids += id;
    }
    return ids;
  }

  uint64_t epoch_ = 0;
  Instant now_;
  ResponseStore store_{30'000, std::chrono::seconds(10),
                       [this](std::string_view /*tenant*/) { return epoch_; }};
};

TEST_F(ResponseStoreTest, AConversationLosesItsLastTurnFirst) {
  Add("1");
  Add("2", "1");
  Add("3", "2");
  Add("4");
  EXPECT_EQ(Stored(), "124");
}

TEST_F(ResponseStoreTest, OneThatCannotFitEvictsNothing) {
  Add("1");
  store_.Add(Arrive(), {.id = "2", .output = std::string(30'000, 'x')}, now_);
  EXPECT_EQ(Stored(), "1");
}

TEST_F(ResponseStoreTest, ANewTurnRenewsThoseBeforeIt) {
  Add("1");
  Add("2");
  now_ += std::chrono::seconds(6);
  Add("3", "1");
  now_ += std::chrono::seconds(6);
  EXPECT_EQ(Stored(), "13");
  store_.Sweep(now_ + std::chrono::seconds(10));
  EXPECT_EQ(store_.bytes(), 0);
}

TEST_F(ResponseStoreTest, ARequestThatCameBeforeAnErasureLeavesNothing) {
  const ResponseStore::Origin before_ours = Arrive();
  store_.Erase("a", now_);
  AddFrom(before_ours, "1");
  Add("2");
  EXPECT_EQ(Stored(), "2");

  const ResponseStore::Origin before_anothers = Arrive();
  ++epoch_;
  AddFrom(before_anothers, "3");
  Add("4");
  EXPECT_EQ(Stored(), "4");
}

}  // namespace
}  // namespace kvkeep
