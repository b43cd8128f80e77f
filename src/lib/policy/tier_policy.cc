#include "lib/policy/tier_policy.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "lib/base/check.h"

namespace kvkeep {
namespace {

// What reading a block from the disk costs, beside computing it.
constexpr float kDiskReadCost = 0.125F;

// The part of a deep block's greater cost that counts. In full, it would give up a third of the
// gain in hits for hardly any more compute saved.
constexpr double kDepthWeight = 0.125;

// LRU's ranks are of the size of learned ones, since a queue remembers both.
constexpr double kLruWorth = 0.05;

// After a write is lost, the disk is short for so many requests.
constexpr int32_t kBackloggedRequests = 256;

// The disk has room again when it has lost this part of what it held.
constexpr int64_t kDiskRoomShare = 16;

// A read with no look-up counts again when it has grown by this part.
constexpr uint32_t kStepsOfRead = 16;

// The ranks of runs that go only if no other is found.
constexpr float kNeverEvicted = std::numeric_limits<float>::max();
constexpr float kUnranked = kNeverEvicted / 2;

// Each part of a long prompt costs as much as all before it, so parts count in steps that grow.
// This one has only known keys, and ends little past what its request has already asked for.
bool IsShortStep(const RunTree& tree, std::span<const uint64_t> keys) {
  const KeyId first = tree.Find(keys.front());
  const KeyId last = tree.Find(keys.back());
  if (first == kNoId || last == kNoId || !tree.is_known(first) || !tree.is_known(last))
    return false;
  const KeyId parent = tree.ParentOf(tree.run_of(first));
  return parent != kNoId && !tree.runs().is_waiting(tree.run_of(parent)) &&
         tree.depth(first) + keys.size() < tree.depth(parent) + tree.depth(parent) / kStepsOfRead;
}

}  // namespace

void TierPolicy::set_doubling_depth(double keys) {
  const std::scoped_lock lock(mutex_);
  // A store gives one for each write, so no one size of value decides.
  doubling_depth_ =
      doubling_depth_ > 0 ? doubling_depth_ * std::pow(keys / doubling_depth_, 1.0 / 64) : keys;
}

void TierPolicy::Use(std::span<const uint64_t> keys, KeySpan span, Instant now) {
  const std::scoped_lock lock(mutex_);
  if (keys.empty() || (span == KeySpan::kPart && IsShortStep(tree_, keys))) return;
  UseLocked(keys, span, /*is_lookup=*/true, now);
}

void TierPolicy::UseUnannounced(std::span<const uint64_t> keys, Instant now) {
  const std::scoped_lock lock(mutex_);
  if (keys.empty()) return;
  const KeyId first = tree_.Find(keys.front());
  if (first == kNoId || !tree_.is_known(first)) return;
  const uint32_t run = tree_.run_of(first);
  if (history_.was_looked_up(run) || !tree_.runs().is_waiting(run)) return;
  if (!IsShortStep(tree_, keys)) UseLocked(keys, KeySpan::kPart, /*is_lookup=*/false, now);
}

void TierPolicy::Renew(std::span<const uint64_t> keys, Instant now, ReplyTraits reply) {
  if (keys.empty()) return;
  const std::scoped_lock lock(mutex_);
  tree_.runs().Advance(now);
  history_.Renew(keys, reply);
  victim_runs_.fill(kNoId);
}

bool TierPolicy::Knows(uint64_t key) const {
  const std::scoped_lock lock(mutex_);
  const KeyId id = tree_.Find(key);
  return id != kNoId && tree_.is_known(id);
}

KeyId TierPolicy::Hold(CacheTier tier, uint64_t key) {
  const std::scoped_lock lock(mutex_);
  // A disk that holds more than when it was full has gained room, or has smaller blocks now.
  if (tree_.held_keys(CacheTier::kDisk) - full_disk_keys_ > full_disk_keys_ / kDiskRoomShare) {
    full_disk_keys_ = INT64_MAX;
  }
  return tree_.Hold(tier, key);
}

void TierPolicy::Release(CacheTier tier, KeyId id) {
  const std::scoped_lock lock(mutex_);
  const uint32_t run = tree_.is_known(id) ? tree_.run_of(id) : kNoId;
  tree_.Release(tier, id);
  // What goes for a quota, its age or an erasure would have gone under LRU too.
  if (run != kNoId && !tree_.is_held(id) && run != victim_runs_[static_cast<size_t>(tier)]) {
    shadow_.Take(run, 1);
  }
}

void TierPolicy::AddCandidates(CacheTier tier, std::span<const KeyId> ids) {
  const std::scoped_lock lock(mutex_);
  uint32_t& victim_run = victim_runs_[static_cast<size_t>(tier)];
  for (const KeyId id : ids) {
    tree_.AddCandidate(tier, id);
    const uint32_t run = tree_.run_of(id);
    if (run != victim_run && tree_.node(run).candidates[static_cast<size_t>(tier)] == 1) {
      victim_run = kNoId;
    }
  }
}

void TierPolicy::RemoveCandidate(CacheTier tier, KeyId id) {
  const std::scoped_lock lock(mutex_);
  tree_.RemoveCandidate(tier, id);
}

void TierPolicy::Expect(KeyId id) {
  const std::scoped_lock lock(mutex_);
  tree_.Expect(id);
}

KeyId TierPolicy::Victim(CacheTier tier) {
  const std::scoped_lock lock(mutex_);
  if (CanEvict(tier, RunTree::kLooseRun)) {
    return tree_.node(RunTree::kLooseRun).deepest_candidate[static_cast<size_t>(tier)];
  }
  return VictimLocked(tier);
}

KeyId TierPolicy::DiskVictim(KeyId least_recent) {
  const std::scoped_lock lock(mutex_);
  if (!std::exchange(is_disk_evicting_, true)) full_disk_keys_ = tree_.held_keys(CacheTier::kDisk);
  is_disk_shedding_unknown_ = !tree_.is_known(least_recent);
  if (is_disk_shedding_unknown_ || ActsAsLru()) return least_recent;
  const KeyId victim = VictimLocked(CacheTier::kDisk);
  return tree_.is_known(victim) ? victim : least_recent;
}

bool TierPolicy::IsDiskShort() const {
  const std::scoped_lock lock(mutex_);
  return IsShort();
}

void TierPolicy::NoteWrite() {
  const std::scoped_lock lock(mutex_);
  shadow_.CountWrite();
  is_disk_evicting_ = false;
}

void TierPolicy::NoteLostWrite() {
  const std::scoped_lock lock(mutex_);
  requests_since_lost_write_ = 0;
}

size_t TierPolicy::CountWorthWriting(std::span<const uint64_t> keys) {
  const std::scoped_lock lock(mutex_);
  if (!IsShort() || ActsAsLru()) return keys.size();
  // From the end, since a block that is worth writing needs all before it. But a tail or a reply
  // is not worth a body that would not be written for its own sake.
  size_t worth_writing = 0;
  uint32_t judged = kNoId;
  for (size_t count = keys.size(); count > 0; --count) {
    const KeyId id = tree_.Find(keys[count - 1]);
    if (id == kNoId || !tree_.is_known(id) || tree_.is_held(id, CacheTier::kDisk)) continue;
    const uint32_t run = tree_.run_of(id);
    if (std::exchange(judged, run) == run) continue;
    worth_writing = PaysForWrite(run) ? std::max(worth_writing, count) : 0;
    const RunKind kind = tree_.runs().traits(run).kind;
    if (worth_writing > 0 && kind != RunKind::kTail && kind != RunKind::kReply) break;
  }
  return worth_writing;
}

std::string TierPolicy::Save() const {
  const std::scoped_lock lock(mutex_);
  return tree_.runs().model().Save();
}

bool TierPolicy::Load(std::string_view bytes) {
  const std::scoped_lock lock(mutex_);
  return tree_.runs().model().Load(bytes);
}

void TierPolicy::UseLocked(std::span<const uint64_t> keys, KeySpan span, bool is_lookup,
                           Instant now) {
  tree_.runs().Advance(now);
  history_.Use(keys, span, is_lookup);
  if (IsShort()) shadow_.AdjustPrice(/*lost_writes=*/requests_since_lost_write_ == 0);
  if (requests_since_lost_write_ < kBackloggedRequests) ++requests_since_lost_write_;
  victim_runs_.fill(kNoId);
}

KeyId TierPolicy::VictimLocked(CacheTier tier) {
  KVKEEP_CHECK(!tree_.queue(tier).empty());
  uint32_t& run = victim_runs_[static_cast<size_t>(tier)];
  if (run == kNoId || !CanEvict(tier, run)) run = Search(tier).front().run;
  return tree_.node(run).deepest_candidate[static_cast<size_t>(tier)];
}

bool TierPolicy::IsShort() const {
  return requests_since_lost_write_ < kBackloggedRequests ||
         tree_.held_keys(CacheTier::kDisk) >= full_disk_keys_ - full_disk_keys_ / kDiskRoomShare;
}

bool TierPolicy::ActsAsLru() const {
  return tree_.runs().model().pace() == 0 || shadow_.is_ahead();
}

float TierPolicy::CostAt(double depth) const {
  return doubling_depth_ > 0
             ? static_cast<float>(1 + kDepthWeight * std::max(depth, 0.0) / doubling_depth_)
             : 1;
}

// Expected uses for each unit of time.
float TierPolicy::Worth(uint32_t run) {
  Runs& runs = tree_.runs();
  if (!runs.is_waiting(run)) {
    // Its request is under way, unless that was given up, which gets ever more likely.
    const double age = runs.age(run) + 1;
    return static_cast<float>(std::min(1.0, runs.model().pace() / age) / age);
  }
  // What follows a body cannot be used more often than that, and must not keep it from its turn.
  float worth = runs.Worth(run);
  for (const RunKind kind : {RunKind::kReply, RunKind::kTail}) {
    const KeyId parent = runs.traits(run).kind == kind ? tree_.ParentOf(run) : kNoId;
    if (parent == kNoId) continue;
    run = tree_.run_of(parent);
    if (!runs.is_waiting(run) || runs.traits(run).kind == RunKind::kShared) break;
    worth = std::min(worth, runs.Worth(run));
  }
  return worth;
}

// The compute that a block of the run saves for each unit of time in this tier.
float TierPolicy::Rank(CacheTier tier, uint32_t run) {
  if (!CanEvict(tier, run)) return kNeverEvicted;
  if (run <= RunTree::kExpectedRun) return kUnranked;
  if (ActsAsLru()) return static_cast<float>(kLruWorth / tree_.runs().Slack(run));
  const RunTree::Node& node = tree_.node(run);
  const KeyId deepest = node.deepest_candidate[static_cast<size_t>(tier)];
  const double depth = tree_.depth(deepest) - node.candidates[static_cast<size_t>(tier)] / 2.0;
  const bool is_on_disk = tier != CacheTier::kDisk && tree_.is_held(deepest, CacheTier::kDisk);
  if (!is_on_disk) return Worth(run) * CostAt(depth);
  // A request under way can have it from the disk, so it is worth no more than a good run that
  // waits.
  const float most = tree_.runs().is_waiting(run)
                         ? kUnranked
                         : static_cast<float>(0.5 / tree_.runs().model().pace());
  return std::min(Worth(run), most) * CostAt(depth) * kDiskReadCost;
}

// A block stays for as long as one that follows it does.
bool TierPolicy::CanEvict(CacheTier tier, uint32_t run) const {
  const RunTree::Node& node = tree_.node(run);
  const auto index = static_cast<size_t>(tier);
  return node.candidates[index] > 0 &&
         (run <= RunTree::kExpectedRun || !tree_.HasBranches(tier, node.deepest_candidate[index]));
}

const std::vector<RunQueue::Ranked>& TierPolicy::Search(CacheTier tier) {
  return tree_.queue(tier).Search(tree_.runs(), ActsAsLru(),
                                  [&](uint32_t run) { return Rank(tier, run); });
}

bool TierPolicy::PaysForWrite(uint32_t run) {
  if (!tree_.runs().is_waiting(run)) return true;  // Another request has taken it up since.
  const RunTree::Node& node = tree_.node(run);
  const int32_t missing = node.size - node.candidates[static_cast<size_t>(CacheTier::kDisk)];
  const float cost = CostAt(tree_.depth(node.keys.front()) - node.size / 2.0);
  return tree_.runs().Profit(run, RentOfDisk(missing) / cost) > shadow_.write_price();
}

// The mean rank of the blocks that so many would displace.
float TierPolicy::RentOfDisk(int64_t blocks) {
  constexpr CacheTier kTier = CacheTier::kDisk;
  if (tree_.queue(kTier).empty() || is_disk_shedding_unknown_) return 0;
  int64_t found = std::min(blocks, full_disk_keys_ - tree_.held_keys(kTier));  // Free room.
  found = std::max<int64_t>(found, 0);
  float sum = 0;
  for (const auto [rank, run] : Search(kTier)) {
    if (rank >= kUnranked) break;
    const int64_t taken =
        std::min<int64_t>(tree_.node(run).candidates[static_cast<size_t>(kTier)], blocks - found);
    sum += rank * static_cast<float>(taken);
    found += taken;
  }
  return found > 0 ? sum / static_cast<float>(found) : 0;
}

}  // namespace kvkeep
