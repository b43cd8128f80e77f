#include "tools/gate/store_link.h"

#include <gmock/gmock.h>

#include <atomic>
#include <future>

namespace kvkeep {
namespace {

// Only what a gate uses. A test changes it as the daemon would change.
class FakeStore : public Store {
 public:
  Result<StoreOperation> LookUp(const StoreScope&, std::vector<std::string>) override {
    return Absent();
  }
  Result<StoreOperation> Read(const StoreScope&, std::vector<std::string>,
                              std::vector<std::span<std::byte>>) override {
    return Absent();
  }
  Result<StoreOperation> Write(const StoreScope&, std::vector<std::string>,
                               std::vector<std::span<const std::byte>>) override {
    return Absent();
  }
  Result<StoreOperation> Renew(const StoreScope&, std::vector<std::string>) override {
    return Absent();
  }
  StoreStats stats() const override { return {}; }
  Status Flush() override { return {}; }
  Result<std::vector<TierStats>> GetTierStats() override { return Absent(); }

  Result<ErasureReport> Erase(const std::string&) override {
    ++epoch;
    if (dies_after_erasing) is_up = false;
    return ErasureReport();
  }

  Result<OwnerToken> IssueToken(const std::string&, int64_t) override {
    if (!is_up) return Absent();
    const int64_t now = epoch;
    return OwnerToken{.text = "token" + std::to_string(now), .epoch = now};
  }

  std::atomic<int64_t> epoch = 0;
  std::atomic<bool> is_up = true;
  std::atomic<bool> dies_after_erasing = false;

 private:
  static tl::unexpected<Error> Absent() { return Fail(ErrorCode::kUnavailable, "absent"); }
};

class StoreLinkTest : public testing::Test {
 protected:
  TenantScope Scope() { return link.ScopeOf(tenants.all().front(), {}); }

  std::string SaltWith(std::string_view token) {
    while (true) {
      if (const TenantScope scope = Scope(); scope.token == token) return scope.Salt("");
    }
  }

  Tenants tenants = Tenants::Load("", "").value();
  FakeStore* store = new FakeStore;
  StoreLink link{std::unique_ptr<Store>(store), tenants};
};

TEST_F(StoreLinkTest, AnErasedSaltGoesEvenIfTheStoreDiesBeforeGivingAnotherEpoch) {
  const std::string erased = SaltWith("token0");
  store->dies_after_erasing = true;
  std::promise<bool> done;
  ASSERT_TRUE(
      link.Erase("default", [&](const auto& report) { done.set_value(report.has_value()); }));
  ASSERT_TRUE(done.get_future().get());
  EXPECT_NE(Scope().Salt(""), erased);
  EXPECT_EQ(Scope().token, "");
}

TEST_F(StoreLinkTest, AStoreThatForgetsAnErasureBringsNoSaltBack) {
  const std::string erased = SaltWith("token0");
  EXPECT_EQ(SaltWith("token0"), erased);
  store->epoch = 5;
  EXPECT_NE(SaltWith("token5"), erased);
  store->epoch = 0;
  EXPECT_NE(SaltWith("token0"), erased);
}

}  // namespace
}  // namespace kvkeep
