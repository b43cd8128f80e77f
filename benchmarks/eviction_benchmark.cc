// The default eviction policy on traces: beside published policies, through a pool, RAM and a disk,
// and through the Store. See docs/internals/replay.md.
//
//   eviction_benchmark [baselines] [tiers] [store] TRACE@BLOCKS,BLOCKS... ...
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdio>
#include <filesystem>
#include <functional>
#include <ranges>
#include <set>
#include <sstream>
#include <string>
#include <vector>

#include "eviction_baselines.h"
#include "kvkeep/layout.h"
#include "kvkeep/store.h"
#include "lib/base/check.h"
#include "tools/replay/hit_rates.h"

namespace kvkeep {
namespace {

constexpr int64_t kMinBlocks = 100;

// A trace and a total capacity, with the hit tokens of one cache of that size.
struct Case {
  const Trace& trace;
  int64_t blocks = 0;
  int64_t input_tokens = 0;
  int64_t lru = 0;
  int64_t learned = 0;
  int64_t optimal = 0;

  double Rate(int64_t tokens) const {
    return static_cast<double>(tokens) / static_cast<double>(std::max<int64_t>(input_tokens, 1));
  }

  // Of the gap from LRU to optimal, in percent.
  double Share(int64_t gained_tokens) const {
    return 100.0 * static_cast<double>(gained_tokens) /
           static_cast<double>(std::max<int64_t>(optimal - lru, 1));
  }
};

// A Markdown table with a column for each capacity, and one for their mean.
class CaseTable {
 public:
  CaseTable(std::string_view title, std::span<const Case> cases) : cases_(cases) {
    fmt::print("\n| {} |", title);
    for (const Case& each : cases) fmt::print(" {} |", each.blocks);
    fmt::print(" Mean |\n|{}\n", fmt::join(std::vector<std::string>(cases.size() + 2, "---|"), ""));
  }

  // `value_of` is given each case's index.
  void AddRow(std::string_view name, int digits,
              const std::function<double(size_t)>& value_of) const {
    double sum = 0;
    fmt::print("| {} |", name);
    for (size_t index = 0; index < cases_.size(); ++index) {
      const double value = value_of(index);
      fmt::print(" {:.{}f} |", value, digits);
      sum += value;
    }
    fmt::print(" {:.{}f} |\n", sum / static_cast<double>(cases_.size()), digits);
    (void)std::fflush(stdout);
  }

 private:
  std::span<const Case> cases_;
};

// A baseline sees a request's blocks one by one, and the order matters much. With `hits_first`, it
// cannot evict a block that the request has hit and not yet shown to it.
int64_t BaselineHitTokens(const Trace& trace, BaselineCache& cache, bool tail_first,
                          bool hits_first) {
  const auto has = [&](TraceBlock block) { return cache.Has(block); };
  int64_t tokens = 0;
  for (const TraceRequest& request : trace.requests) {
    std::vector<TraceBlock> blocks = request.blocks;
    tokens += HitTokensOf(trace, request, std::ranges::find_if_not(blocks, has) - blocks.begin());
    for (size_t i = 1; i < blocks.size(); ++i) cache.Link(blocks[i - 1], blocks[i]);
    if (tail_first) std::ranges::reverse(blocks);
    if (hits_first) std::ranges::stable_partition(blocks, has);
    for (const TraceBlock block : blocks) cache.Access(block);
  }
  return tokens;
}

int64_t BestHitTokens(const Baseline& baseline, const Case& each) {
  int64_t best = 0;
  for (const Baseline::Make& make : baseline.variants) {
    for (const bool tail_first : {false, true}) {
      for (const bool hits_first : {false, true}) {
        const auto cache = make(each.blocks, each.trace.num_blocks);
        best = std::max(best, BaselineHitTokens(each.trace, *cache, tail_first, hits_first));
      }
    }
  }
  return best;
}

void CompareBaselines(std::span<const Case> cases) {
  const CaseTable table("One cache, blocks", cases);
  table.AddRow("Hit rate: lru", 4, [&](size_t i) { return cases[i].Rate(cases[i].lru); });
  table.AddRow("default", 4, [&](size_t i) { return cases[i].Rate(cases[i].learned); });
  table.AddRow("optimal", 4, [&](size_t i) { return cases[i].Rate(cases[i].optimal); });
  table.AddRow("Gap closed, %: default", 1,
               [&](size_t i) { return cases[i].Share(cases[i].learned - cases[i].lru); });
  for (const Baseline& baseline : Baselines()) {
    table.AddRow(baseline.name, 1, [&](size_t i) {
      return cases[i].Share(BestHitTokens(baseline, cases[i]) - cases[i].lru);
    });
  }
}

// Each gain is a share of one cache's gap, so that it can be set beside that cache's.
void AddGains(const CaseTable& table, std::span<const Case> cases, std::span<const HitRate> learned,
              std::span<const HitRate> lru) {
  table.AddRow("Hit rate: lru", 4, [&](size_t i) { return cases[i].Rate(lru[i].hit_tokens); });
  table.AddRow("default", 4, [&](size_t i) { return cases[i].Rate(learned[i].hit_tokens); });
  table.AddRow("Gain over LRU in the same tiers, % of the gap", 1,
               [&](size_t i) { return cases[i].Share(learned[i].hit_tokens - lru[i].hit_tokens); });
  table.AddRow("Over LRU in one cache", 1,
               [&](size_t i) { return cases[i].Share(learned[i].hit_tokens - cases[i].lru); });
  if (lru.front().written_blocks == 0) return;
  table.AddRow("Written to disk, over LRU's", 2, [&](size_t i) {
    return static_cast<double>(learned[i].written_blocks) /
           static_cast<double>(lru[i].written_blocks);
  });
}

void CompareTiers(std::span<const Case> cases) {
  std::vector<HitRate> learned;
  std::vector<HitRate> lru;
  for (const Case& each : cases) {
    const ByTier sizes{each.blocks / 21, each.blocks * 4 / 21, each.blocks * 16 / 21};
    learned.push_back(ReplayHitRate(each.trace, ReplayPolicy::kDefault, sizes));
    lru.push_back(ReplayHitRate(each.trace, ReplayPolicy::kLru, sizes));
  }
  AddGains(CaseTable("Pool, RAM and disk of 1:4:16", cases), cases, learned, lru);
}

// For each request a look-up, a read of the hit and a write of the rest, with no pause.
int64_t StoreHitTokens(const Trace& trace, Store& store, bool has_disk) {
  std::vector<std::byte> bytes;
  int64_t tokens = 0;
  for (const TraceRequest& request : trace.requests) {
    if (request.blocks.empty()) continue;
    std::vector<std::string> keys;
    std::vector<std::span<std::byte>> values;
    bytes.resize(std::max<size_t>(bytes.size(), request.blocks.size() * kBlockAlignmentBytes));
    for (const TraceBlock block : request.blocks) {
      values.push_back(
          std::span(bytes).subspan(keys.size() * kBlockAlignmentBytes, kBlockAlignmentBytes));
      keys.push_back(std::to_string(block));
    }
    const auto count_leading = [](const Result<StoreOperation>& operation) {
      const std::span<const StoreOutcome> outcomes = operation.value().Wait();
      const auto is_ok = [](StoreOutcome outcome) { return outcome == StoreOutcome::kOk; };
      return std::ranges::find_if_not(outcomes, is_ok) - outcomes.begin();
    };
    int64_t hit = count_leading(store.LookUp({}, keys));
    if (hit > 0) {
      hit = count_leading(store.Read({}, {keys.begin(), keys.begin() + hit},
                                     {values.begin(), values.begin() + hit}));
    }
    tokens += HitTokensOf(trace, request, hit);
    if (hit == std::ssize(keys)) continue;
    store.Write({}, {keys.begin() + hit, keys.end()}, {values.begin() + hit, values.end()})
        .value()
        .Wait();
    // Or the queue of writes, which is larger than these tiers, would count as cache.
    const bool is_written = !has_disk || store.Flush().has_value();
    KVKEEP_CHECK(is_written);
  }
  return tokens;
}

// The disk's size covers its index too. The result's capacity is what it really held.
HitRate PlayOnStore(const Trace& trace, ByTier blocks) {
  const std::filesystem::path folder =
      std::filesystem::temp_directory_path() / fmt::format("kvkeep-eviction-{}", getpid());
  TierOptions tiers{.ram_bytes = blocks.ram * kBlockAlignmentBytes,
                    .state_directory = folder / "state"};
  if (blocks.disk > 0) {
    tiers.disk_directory = folder / "disk";
    tiers.disk_bytes = blocks.disk * kBlockAlignmentBytes;
  }
  std::unique_ptr<Store> store = Store::Open({.tiers = tiers}).value();
  HitRate rate{.capacity_blocks = blocks,
               .hit_tokens = StoreHitTokens(trace, *store, blocks.disk > 0)};
  if (blocks.disk > 0) {
    const TierStats disk = store->GetTierStats().value().back();
    rate.capacity_blocks.disk = disk.stored_bytes / kBlockAlignmentBytes;
    rate.written_blocks = disk.written_bytes / kBlockAlignmentBytes;
  }
  store.reset();
  std::filesystem::remove_all(folder);
  return rate;
}

// A store's RAM holds what was last read from its disk or written to it. So under LRU the two would
// hit as the disk alone does.
void CompareStore(std::span<const Case> cases, bool has_disk) {
  std::vector<HitRate> learned;
  std::vector<HitRate> lru;
  for (const Case& each : cases) {
    const int64_t disk = has_disk ? each.blocks * 4 / 5 : 0;
    learned.push_back(PlayOnStore(each.trace, {.ram = each.blocks - disk, .disk = disk}));
    const ByTier held = learned.back().capacity_blocks;
    lru.push_back(ReplayHitRate(each.trace, ReplayPolicy::kLru,
                                has_disk ? ByTier{.disk = held.disk} : ByTier{.pool = held.ram}));
  }
  AddGains(CaseTable(has_disk ? "Store, RAM and disk of 1:4" : "Store, RAM alone", cases), cases,
           learned, lru);
}

// None if one of them is bad.
std::vector<Case> CasesOf(const Trace& trace, const std::string& sizes) {
  constexpr std::array kPolicies = {ReplayPolicy::kLru, ReplayPolicy::kDefault,
                                    ReplayPolicy::kOptimal};
  std::vector<Case> cases;
  std::istringstream items(sizes);
  for (std::string item; std::getline(items, item, ',');) {
    int32_t blocks = 0;
    const char* end = item.data() + item.size();
    if (std::from_chars(item.data(), end, blocks).ptr != end || blocks < kMinBlocks) return {};
    const HitRates rates = ReplayHitRates(trace, kPolicies, std::array{ByTier{.pool = blocks}});
    cases.push_back({trace, blocks, rates.input_tokens, rates.results[0].hit_tokens,
                     rates.results[1].hit_tokens, rates.results[2].hit_tokens});
  }
  return cases;
}

Status Run(std::span<char*> arguments) {
  const auto usage = [] {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("usage: eviction_benchmark [baselines] [tiers] [store] "
                            "TRACE@BLOCKS,BLOCKS... ..., with at least {} blocks",
                            kMinBlocks));
  };
  const std::set<std::string> all_parts = {"baselines", "tiers", "store"};
  std::set<std::string> parts;
  for (; !arguments.empty() && all_parts.contains(arguments.front());
       arguments = arguments.subspan(1)) {
    parts.insert(arguments.front());
  }
  if (arguments.empty()) return usage();
  if (parts.empty()) parts = all_parts;
  if (parts.contains("baselines")) CheckBaselines();
  for (const std::string argument : arguments) {
    const size_t at = argument.rfind('@');
    if (at == std::string::npos) return usage();
    const Result<Trace> trace = ReadTrace(argument.substr(0, at));
    if (!trace) return Fail(trace.error());
    const std::vector<Case> cases = CasesOf(*trace, argument.substr(at + 1));
    if (cases.empty()) return usage();
    fmt::print("\n{}\n", argument.substr(0, at));
    if (parts.contains("baselines")) CompareBaselines(cases);
    if (parts.contains("tiers")) CompareTiers(cases);
    if (!parts.contains("store")) continue;
    CompareStore(cases, /*has_disk=*/false);
    CompareStore(cases, /*has_disk=*/true);
  }
  return {};
}

}  // namespace
}  // namespace kvkeep

// NOLINTNEXTLINE(bugprone-exception-escape): a store that fails should end it, with the message.
int main(int argc, char** argv) {
  const kvkeep::Status status = kvkeep::Run({argv + 1, argv + argc});
  if (!status) fmt::print(stderr, "{}\n", status.error().message);
  return status ? 0 : 1;
}
