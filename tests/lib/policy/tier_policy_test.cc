#include "lib/policy/tier_policy.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <map>
#include <random>
#include <vector>

namespace kvkeep {
namespace {

using PolicyKeys = std::vector<uint64_t>;

// Tiers that hold nothing but keys, and a clock.
class KeyTiers {
 public:
  explicit KeyTiers(size_t evicted_keys = kDefaultEvictedKeys) : policy(evicted_keys) {}

  PolicyKeys Extend(PolicyKeys keys, int count) {
    while (count-- > 0) keys.push_back(++last_key_);
    return keys;
  }

  void Ask(const PolicyKeys& keys, ReplyEnding ending = ReplyEnding::kUnknown) {
    now += std::chrono::seconds(1);
    policy.Use(keys, KeySpan::kWhole, now);
    policy.Renew(keys, now, {ending});
  }

  void Put(CacheTier tier, std::span<const uint64_t> keys) {
    for (const uint64_t key : keys) {
      if (Has(tier, key)) continue;
      const KeyId id = held(tier)[key] = policy.Hold(tier, key);
      key_of_[id] = key;
      policy.AddCandidates(tier, {&id, 1});
      if (tier == CacheTier::kDisk) policy.NoteWrite();
    }
  }

  void Drop(CacheTier tier, uint64_t key) {
    const KeyId id = held(tier).extract(key).mapped();
    policy.RemoveCandidate(tier, id);
    policy.Release(tier, id);
  }

  // Keys are numbered as they come, so the disk's least is its oldest.
  uint64_t Evict(CacheTier tier) {
    const KeyId id = tier == CacheTier::kDisk ? policy.DiskVictim(held(tier).begin()->second)
                                              : policy.Victim(tier);
    Drop(tier, key_of_.at(id));
    return key_of_.at(id);
  }

  void EvictDownTo(CacheTier tier, size_t keys) {
    while (held(tier).size() > keys) Evict(tier);
  }

  bool Has(CacheTier tier, uint64_t key) { return held(tier).contains(key); }
  std::map<uint64_t, KeyId>& held(CacheTier tier) { return held_[static_cast<size_t>(tier)]; }

  // Replies that end so come back after three requests, and the others never.
  void Teach(ReplyEnding returning) {
    const ReplyEnding other =
        returning == ReplyEnding::kToolCall ? ReplyEnding::kUnknown : ReplyEnding::kToolCall;
    for (int round = 0; round < 300; ++round) {
      const PolicyKeys first = Extend({}, 4);
      Ask(first, returning);
      Ask(Extend({}, 4), other);
      Ask(Extend({}, 4), other);
      Ask(Extend(first, 1), other);
    }
  }

  // Of two prompts that differ only in how their replies ended.
  ReplyEnding EndingThatGoesFirst() {
    const std::array prompts = {Extend({}, 4), Extend({}, 4)};
    Ask(prompts[0], ReplyEnding::kToolCall);
    Ask(prompts[1], ReplyEnding::kUnknown);
    for (const PolicyKeys& prompt : prompts) Put(CacheTier::kPool, prompt);
    EvictDownTo(CacheTier::kPool, 4);
    return Has(CacheTier::kPool, prompts[0][0]) ? ReplyEnding::kUnknown : ReplyEnding::kToolCall;
  }

  TierPolicy policy;
  Instant now;

 private:
  std::array<std::map<uint64_t, KeyId>, kCacheTiers> held_;
  std::map<KeyId, uint64_t> key_of_;
  uint64_t last_key_ = 0;
};

TEST(TierPolicy, StartsAsLruAndTakesTailsFirst) {
  KeyTiers tiers;
  const std::array prompts = {tiers.Extend({}, 2), tiers.Extend({}, 3)};
  for (const int index : {0, 1, 0}) {
    tiers.Ask(prompts[index]);
    tiers.Put(CacheTier::kRam, prompts[index]);
  }
  for (const uint64_t key : {5, 4, 3, 2, 1}) EXPECT_EQ(tiers.Evict(CacheTier::kRam), key);
}

TEST(TierPolicy, NeverEvictsAKeyThatAnotherOfItsTierFollows) {
  KeyTiers tiers(64);
  std::map<uint64_t, uint64_t> parents;
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  int evictions = 0;
  for (int request = 0; request < 1000; ++request) {
    PolicyKeys keys;
    for (uint64_t key = 1, depth = 1 + random() % 12; depth > 0; --depth) {
      keys.push_back(2 * key + (random() % 4 == 0 ? 1 : 0));
      parents[keys.back()] = std::exchange(key, keys.back());
    }
    tiers.Ask(keys);
    for (tiers.Put(CacheTier::kPool, keys); tiers.held(CacheTier::kPool).size() > 60; ++evictions) {
      const uint64_t victim = tiers.Evict(CacheTier::kPool);
      for (const auto& [key, id] : tiers.held(CacheTier::kPool)) ASSERT_NE(parents[key], victim);
    }
  }
  EXPECT_GT(evictions, 1000);
}

// A store's clients may give keys in any order, twice, or in parts, and tiers lose them at will.
TEST(TierPolicy, AlwaysNamesAKeyOfTheTierWhateverItIsTold) {
  KeyTiers tiers(16);
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed)
  for (int step = 0; step < 20'000; ++step) {
    PolicyKeys keys(1 + random() % 40);
    const uint64_t first = random() % 300;
    for (size_t i = 0; i < keys.size(); ++i)
      keys[i] = random() % 8 == 0 ? random() % 300 : first + i;
    const auto tier = static_cast<CacheTier>(random() % kCacheTiers);
    tiers.now += std::chrono::milliseconds(random() % 100);
    switch (random() % 6) {
      case 0:
        tiers.policy.Use(keys, random() % 2 == 0 ? KeySpan::kWhole : KeySpan::kPart, tiers.now);
        break;
      case 1:
        tiers.policy.UseUnannounced(keys, tiers.now);
        break;
      case 2:
        tiers.policy.Renew(keys, tiers.now);
        ASSERT_LE(tiers.policy.CountWorthWriting(keys), keys.size());
        break;
      case 3:
        tiers.Put(tier, keys);
        tiers.policy.Expect(tiers.held(tier).at(keys.back()));
        break;
      case 4:
        if (tiers.Has(tier, first)) tiers.Drop(tier, first);
        break;
      default:
        tiers.EvictDownTo(tier, random() % 30);
    }
  }
}

TEST(TierPolicy, GivesTwoBlocksOfOneKeyAnIdEach) {
  TierPolicy policy;
  const std::array ids = {policy.Hold(CacheTier::kRam, 7), policy.Hold(CacheTier::kRam, 7)};
  EXPECT_NE(ids[0], ids[1]);
  EXPECT_EQ(policy.Hold(CacheTier::kDisk, 7), ids[0]);
}

TEST(TierPolicy, LearnsWhatAnEndingMeansEvenAgainstItsPrior) {
  KeyTiers agents;
  agents.Teach(ReplyEnding::kToolCall);
  EXPECT_EQ(agents.EndingThatGoesFirst(), ReplyEnding::kUnknown);
  KeyTiers others;
  others.Teach(ReplyEnding::kUnknown);
  EXPECT_EQ(others.EndingThatGoesFirst(), ReplyEnding::kToolCall);
}

TEST(TierPolicy, KeepsWhatItHasLearnedOnlyIfThatIsWhole) {
  KeyTiers before;
  EXPECT_EQ(before.policy.Save(), "");
  before.Teach(ReplyEnding::kToolCall);
  const std::string saved = before.policy.Save();

  KeyTiers after;
  ASSERT_TRUE(after.policy.Load(saved));
  EXPECT_EQ(after.EndingThatGoesFirst(), ReplyEnding::kUnknown);

  KeyTiers cold;
  std::string damaged = saved;
  damaged[damaged.size() / 2] ^= 1;
  EXPECT_FALSE(cold.policy.Load(damaged));
  EXPECT_FALSE(cold.policy.Load(saved.substr(1)));
  EXPECT_EQ(cold.EndingThatGoesFirst(), ReplyEnding::kToolCall);  // The older.
}

TEST(TierPolicy, KeepsAPromptWhileItsRequestIsUnderWay) {
  for (const bool has_ended : {false, true}) {
    KeyTiers tiers;
    tiers.Teach(ReplyEnding::kToolCall);
    const std::array prompts = {tiers.Extend({}, 4), tiers.Extend({}, 4)};
    tiers.Ask(prompts[0], ReplyEnding::kToolCall);
    tiers.policy.Use(prompts[1], KeySpan::kWhole, tiers.now);
    if (has_ended) tiers.policy.Renew(prompts[1], tiers.now);
    for (const PolicyKeys& prompt : prompts) tiers.Put(CacheTier::kRam, prompt);
    tiers.EvictDownTo(CacheTier::kRam, 4);
    EXPECT_EQ(tiers.Has(CacheTier::kRam, prompts[1][0]), !has_ended);
  }
}

TEST(TierPolicy, JoinsAPromptThatIsWrittenInParts) {
  KeyTiers tiers;
  const PolicyKeys prompt = tiers.Extend({}, 6);
  for (const size_t first : {0, 2, 4})
    tiers.policy.Renew(std::span(prompt).subspan(first, 2), tiers.now);
  tiers.policy.Renew(prompt, tiers.now);
  const PolicyKeys other = tiers.Extend({}, 1);
  tiers.Ask(other);
  tiers.policy.Use(std::span(prompt).last(1), KeySpan::kPart, tiers.now);
  tiers.Put(CacheTier::kRam, prompt);
  tiers.Put(CacheTier::kRam, other);
  for (const uint64_t key : {7, 6, 5, 4, 3, 2, 1}) EXPECT_EQ(tiers.Evict(CacheTier::kRam), key);
}

TEST(TierPolicy, KeepsInMemoryWhatTheDiskLacks) {
  for (const int on_disk : {0, 1}) {
    KeyTiers tiers;
    tiers.Teach(ReplyEnding::kToolCall);
    const std::array prompts = {tiers.Extend({}, 4), tiers.Extend({}, 4)};
    for (const PolicyKeys& prompt : prompts) {
      tiers.Ask(prompt, ReplyEnding::kToolCall);
      tiers.Put(CacheTier::kRam, prompt);
    }
    tiers.Put(CacheTier::kDisk, prompts[on_disk]);
    tiers.EvictDownTo(CacheTier::kRam, 4);
    EXPECT_TRUE(tiers.Has(CacheTier::kRam, prompts[1 - on_disk][0]));
  }
}

TEST(TierPolicy, PrefersTheDeeperOfTwoConversationsThatAreAlike) {
  for (const double doubling_depth : {1e9, 0.1}) {
    KeyTiers tiers;
    tiers.policy.set_doubling_depth(doubling_depth);
    tiers.Teach(ReplyEnding::kToolCall);
    const std::array prompts = {tiers.Extend({}, 4), tiers.Extend({}, 4)};
    for (const PolicyKeys& prompt : prompts) tiers.Ask(prompt, ReplyEnding::kToolCall);
    // The older is nearer its return, and the tier has only its first block.
    tiers.Put(CacheTier::kRam, std::span(prompts[0]).first(1));
    tiers.Put(CacheTier::kRam, std::span(prompts[1]).subspan(2, 1));
    EXPECT_EQ(tiers.Evict(CacheTier::kRam), doubling_depth > 1 ? prompts[1][2] : prompts[0][0]);
  }
}

TEST(TierPolicy, HasRoomAgainOnceTheDiskIsErased) {
  KeyTiers tiers;
  const PolicyKeys keys = tiers.Extend({}, 100);
  tiers.Put(CacheTier::kDisk, keys);
  tiers.Evict(CacheTier::kDisk);
  EXPECT_TRUE(tiers.policy.IsDiskShort());
  for (const uint64_t key : std::span(keys).last(50)) tiers.Drop(CacheTier::kDisk, key);
  EXPECT_FALSE(tiers.policy.IsDiskShort());
}

TEST(TierPolicy, HasRoomAgainOnceTheDiskHoldsMoreThanWhenItWasFull) {
  KeyTiers tiers;
  tiers.Put(CacheTier::kDisk, tiers.Extend({}, 100));
  tiers.EvictDownTo(CacheTier::kDisk, 50);  // For one large write.
  tiers.Put(CacheTier::kDisk, tiers.Extend({}, 50));
  EXPECT_TRUE(tiers.policy.IsDiskShort());
  tiers.Put(CacheTier::kDisk, tiers.Extend({}, 20));
  EXPECT_FALSE(tiers.policy.IsDiskShort());
}

// LRU would have lost to the quota too, so that is no reason to fall back on it.
TEST(TierPolicy, KeepsPartOfALoopBesideATenantThatIsOverItsQuota) {
  KeyTiers tiers;
  std::vector<PolicyKeys> loop(30);
  for (PolicyKeys& prompt : loop) prompt = tiers.Extend({}, 10);
  const PolicyKeys over_quota = tiers.Extend({}, 30);
  int hits = 0;
  for (size_t turn = 0; turn < 600; ++turn) {
    hits += tiers.Has(CacheTier::kRam, loop[turn % loop.size()].back()) ? 1 : 0;
    for (const PolicyKeys& prompt : {loop[turn % loop.size()], over_quota}) {
      tiers.Ask(prompt);
      tiers.Put(CacheTier::kRam, prompt);
    }
    for (const uint64_t key : std::span(over_quota).subspan(10)) tiers.Drop(CacheTier::kRam, key);
    tiers.EvictDownTo(CacheTier::kRam, 200);
  }
  EXPECT_GT(hits, 250);  // LRU has none.
}

TEST(TierPolicy, WritesEverythingUntilTheDiskIsShort) {
  enum class Disk { kRoomy, kFull, kBehind };
  for (const Disk disk : {Disk::kRoomy, Disk::kFull, Disk::kBehind}) {
    SCOPED_TRACE(static_cast<int>(disk));
    KeyTiers tiers;
    const auto count_written = [&](ReplyEnding ending) {
      const PolicyKeys prompt = tiers.Extend({}, 4);
      tiers.Ask(prompt, ending);
      const size_t count = tiers.policy.CountWorthWriting(prompt);
      tiers.EvictDownTo(CacheTier::kDisk, disk == Disk::kFull ? 100 - count : SIZE_MAX);
      tiers.Put(CacheTier::kDisk, std::span(prompt).first(count));
      if (ending == ReplyEnding::kToolCall) tiers.Ask(prompt);
      return count;
    };
    // Of 200 prompts that do not come back and 40 that do, once the price has settled.
    std::array<size_t, 2> written{};
    for (int request = 1; request <= 840; ++request) {
      const bool returns = request % 6 == 0;
      const size_t count = count_written(returns ? ReplyEnding::kToolCall : ReplyEnding::kUnknown);
      if (disk == Disk::kBehind && count > 0 && request % 6 == 3) tiers.policy.NoteLostWrite();
      if (request > 600) written[returns ? 1 : 0] += count;
    }
    EXPECT_GE(written[1], 3U * 40);
    EXPECT_EQ(written[0] == 800, disk == Disk::kRoomy);
    EXPECT_EQ(written[0] < 500, disk != Disk::kRoomy);
  }
}

}  // namespace
}  // namespace kvkeep
