// The test finds a request's fields by reflection too, so it covers a new one with no edit.
#include <gtest/gtest.h>

#include <boost/pfr/core.hpp>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <type_traits>
#include <utility>

#include "server/chat/reasoning_format.h"
#include "server/chat/tool_formats/tool_format.h"
#include "server/generation/response_cache.h"

namespace kvkeep {
namespace {

// Changes each thing that `value` holds, however deeply, and calls `changed` after each change.
// What is empty is filled first. The delivery options are left alone.
template <typename T>
void ChangeEachField(T& value, const std::function<void()>& changed) {
  if constexpr (std::is_same_v<T, DeliveryOptions>) {
    return;
  } else if constexpr (std::is_same_v<T, const ReasoningFormat*>) {
    value = &HarmonyChannels();
    changed();
  } else if constexpr (std::is_pointer_v<T>) {
    value = &HermesFormat();
    changed();
  } else if constexpr (std::is_same_v<T, bool>) {
    value = !value;
    changed();
  } else if constexpr (std::is_scalar_v<T>) {
    value = static_cast<T>(static_cast<int64_t>(value) + 1);
    changed();
  } else if constexpr (std::is_same_v<T, std::string>) {
    value += 'a';
    changed();
  } else if constexpr (std::is_same_v<T, std::set<std::string>>) {
    for (const char* name : {"a", "b"}) {
      value = {name};
      changed();
    }
  } else if constexpr (std::is_same_v<T, std::shared_ptr<const ReplySyntax>>) {
    const auto own = std::make_shared<ReplySyntax>(*value);
    value = own;
    ChangeEachField(*own, changed);
  } else if constexpr (requires { value.emplace_back(); }) {
    auto& item = value.emplace_back();
    changed();
    ChangeEachField(item, changed);
  } else if constexpr (requires { value.has_value(); }) {
    value.emplace();
    changed();
    ChangeEachField(*value, changed);
  } else if constexpr (requires { value.second; }) {
    ChangeEachField(value.first, changed);
    ChangeEachField(value.second, changed);
  } else {
    boost::pfr::for_each_field(value, [&](auto& field) { ChangeEachField(field, changed); });
  }
}

Digest KeyOf(const TokenizedRequest& request) { return ResponseKey("a", 1, request); }

TEST(ResponseKeyTest, EveryFieldOfARequestChangesIt) {
  TokenizedRequest request;
  std::set<Digest> keys{KeyOf(request)};
  int changes = 0;
  ChangeEachField(request, [&] {
    ++changes;
    EXPECT_TRUE(keys.insert(KeyOf(request)).second) << "change " << changes;
  });
  EXPECT_GT(changes, 40);
}

TEST(ResponseKeyTest, ItDependsOnValuesAndNotOnTheirAddressesOrOnDelivery) {
  TokenizedRequest first;
  TokenizedRequest second;
  ChangeEachField(first, [] {});
  ChangeEachField(second, [] {});
  second.delivery = {.stream = true,
                     .include_usage = true,
                     .retention = {.time = std::chrono::hours(1)},
                     .system_text = "Be brief."};
  EXPECT_EQ(KeyOf(first), KeyOf(second));
}

TEST(ResponseKeyTest, TheTenantAndItsErasuresChangeIt) {
  EXPECT_EQ(ResponseKey("a", 1, {}), KeyOf({}));
  EXPECT_NE(ResponseKey("b", 1, {}), KeyOf({}));
  EXPECT_NE(ResponseKey("a", 2, {}), KeyOf({}));
}

TEST(ResponseKeyTest, TheSameItemsInOtherListsChangeIt) {
  EXPECT_NE(KeyOf({.prompts = {{1, 2}, {3}}}), KeyOf({.prompts = {{1}, {2, 3}}}));
  EXPECT_NE(KeyOf({.options = {.stop_strings = {"ab", "c"}}}),
            KeyOf({.options = {.stop_strings = {"a", "bc"}}}));
}

}  // namespace
}  // namespace kvkeep
