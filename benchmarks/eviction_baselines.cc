#include "eviction_baselines.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <random>
#include <ranges>
#include <utility>

#include "lib/base/check.h"
#include "lib/base/id_list.h"

namespace kvkeep {
namespace {

// Blocks in order of arrival.
class BlockQueue {
 public:
  explicit BlockQueue(size_t num_blocks) : has_(num_blocks) {}

  int64_t size() const { return size_; }
  bool Has(uint32_t block) const { return has_[block]; }
  uint32_t oldest() const { return order_.front(); }

  // It becomes the newest, whether or not it was there.
  void Push(uint32_t block) {
    Remove(block);
    order_.PushBack(links_, block);
    has_[block] = true;
    ++size_;
  }

  // Returns whether it was there.
  bool Remove(uint32_t block) {
    if (!has_[block]) return false;
    order_.Remove(links_, block);
    has_[block] = false;
    --size_;
    return true;
  }

  uint32_t Pop() {
    const uint32_t block = oldest();
    Remove(block);
    return block;
  }

 private:
  IdList order_;
  std::vector<IdList::Link> links_;
  std::vector<bool> has_;
  int64_t size_ = 0;
};

// Yang et al., SOSP 2023. A tenth of the cache is a queue in which new blocks are on trial, and
// those that fail it are remembered in a ghost queue. The rest is a clock of two bits.
class S3Fifo final : public BaselineCache {
 public:
  S3Fifo(int64_t capacity, size_t num_blocks, int hits_to_stay)
      : capacity_(capacity),
        hits_to_stay_(hits_to_stay),
        small_(num_blocks),
        main_(num_blocks),
        ghosts_(num_blocks),
        hits_(num_blocks) {}

  bool Has(uint32_t block) const override { return small_.Has(block) || main_.Has(block); }

  void Access(uint32_t block) override {
    if (Has(block)) {
      hits_[block] = std::min(hits_[block] + 1, 3);
      return;
    }
    const bool is_ghost = ghosts_.Remove(block);
    while (small_.size() + main_.size() >= capacity_) {
      if (small_.size() >= capacity_ / 10) {
        EndTrial(small_.Pop());
      } else if (const uint32_t oldest = main_.Pop(); hits_[oldest]-- > 0) {
        main_.Push(oldest);
      }
    }
    hits_[block] = 0;
    (is_ghost ? main_ : small_).Push(block);
  }

 private:
  void EndTrial(uint32_t block) {
    (hits_[block] >= hits_to_stay_ ? main_ : ghosts_).Push(block);
    hits_[block] = 0;
    if (ghosts_.size() > capacity_ - capacity_ / 10) ghosts_.Pop();
  }

  const int64_t capacity_;
  const int hits_to_stay_;
  BlockQueue small_;
  BlockQueue main_;
  BlockQueue ghosts_;
  std::vector<int> hits_;
};

// Megiddo and Modha, FAST 2003. Blocks seen once and those seen again have an LRU list each, and a
// miss of one that a list lately evicted moves the boundary in that list's favour.
class Arc final : public BaselineCache {
 public:
  Arc(int64_t capacity, size_t num_blocks)
      : capacity_(capacity),
        once_(num_blocks),
        again_(num_blocks),
        once_ghosts_(num_blocks),
        again_ghosts_(num_blocks) {}

  bool Has(uint32_t block) const override { return once_.Has(block) || again_.Has(block); }

  void Access(uint32_t block) override {
    if (once_ghosts_.Has(block)) {
      target_ =
          std::min(target_ + Step(again_ghosts_, once_ghosts_), static_cast<double>(capacity_));
      Replace(/*ties_go_to_once=*/false);
    } else if (again_ghosts_.Has(block)) {
      target_ = std::max(target_ - Step(once_ghosts_, again_ghosts_), 0.0);
      Replace(/*ties_go_to_once=*/true);
    } else if (!Has(block)) {
      MakeRoomForNew();
      once_.Push(block);
      return;
    }
    for (BlockQueue* queue : {&once_, &once_ghosts_, &again_ghosts_}) queue->Remove(block);
    again_.Push(block);
  }

 private:
  static double Step(const BlockQueue& other, const BlockQueue& own) {
    return std::max(static_cast<double>(other.size()) / static_cast<double>(own.size()), 1.0);
  }

  void MakeRoomForNew() {
    const int64_t seen_once = once_.size() + once_ghosts_.size();
    const int64_t known = seen_once + again_.size() + again_ghosts_.size();
    if (once_.size() == capacity_) {
      once_.Pop();
    } else if (known >= capacity_) {
      if (seen_once == capacity_) {
        once_ghosts_.Pop();
      } else if (known == 2 * capacity_) {
        again_ghosts_.Pop();
      }
      Replace(/*ties_go_to_once=*/false);
    }
  }

  void Replace(bool ties_go_to_once) {
    const auto size = static_cast<double>(once_.size());
    const bool is_over = size > target_ || (ties_go_to_once && size == target_);
    if (again_.size() == 0 || (once_.size() > 0 && is_over)) {
      once_ghosts_.Push(once_.Pop());
    } else {
      again_ghosts_.Push(again_.Pop());
    }
  }

  const int64_t capacity_;
  double target_ = 0;  // For the size of `once_`.
  BlockQueue once_;
  BlockQueue again_;
  BlockQueue once_ghosts_;
  BlockQueue again_ghosts_;
};

// Jiang and Zhang, SIGMETRICS 2002. Blocks of low inter-reference recency (LIR) have all but a
// hundredth of the cache. Another takes the place of the least recent of them if it comes twice
// within that one's absence. The stack has no limit here, which can only help it.
class Lirs final : public BaselineCache {
 public:
  Lirs(int64_t capacity, size_t num_blocks)
      : capacity_(capacity),
        lir_capacity_(capacity - std::max<int64_t>(capacity / 100, 1)),
        stack_(num_blocks),
        lir_(num_blocks),
        resident_hir_(num_blocks) {}

  bool Has(uint32_t block) const override { return lir_.Has(block) || resident_hir_.Has(block); }

  void Access(uint32_t block) override {
    if (!Has(block) && lir_.size() + resident_hir_.size() == capacity_) resident_hir_.Pop();
    if (stack_.Has(block) || lir_.size() < lir_capacity_) {
      resident_hir_.Remove(block);
      lir_.Push(block);
      if (lir_.size() > lir_capacity_) resident_hir_.Push(lir_.Pop());
    } else {
      resident_hir_.Push(block);
    }
    stack_.Push(block);
    while (!lir_.Has(stack_.oldest())) stack_.Pop();
  }

 private:
  const int64_t capacity_;
  const int64_t lir_capacity_;
  BlockQueue stack_;
  BlockQueue lir_;
  BlockQueue resident_hir_;
};

// Beckmann, Chen and Cidon, NSDI 2018. Of a sample, it evicts the block with the fewest expected
// hits for each unit of its expected further stay, given its age and its age at its last hit. Ages
// count accesses. The paper learns once in a million of them, which is longer than our traces.
class Lhd final : public BaselineCache {
 public:
  // The cache turns over once in `ages_per_turnover` ages, if nothing hits.
  Lhd(int64_t capacity, size_t num_blocks, int ages_per_turnover)
      : capacity_(capacity),
        age_unit_(std::max<int64_t>(capacity / ages_per_turnover, 1)),
        blocks_(num_blocks),
        next_(num_blocks, kNoNext) {
    for (AgeClass& each : classes_) {
      for (int age = 0; age < kAges; ++age) each[age].density = 1.0 / (age + 1);  // As LRU.
    }
  }

  bool Has(uint32_t block) const override { return blocks_[block].is_resident; }

  void Access(uint32_t id) override {
    Block& block = blocks_[id];
    if (block.is_resident) {
      ++CountsOf(block).hits;
      block.age_class = std::bit_width(static_cast<unsigned>(AgeOf(block) + 1));
    } else {
      block.age_class = 0;
      const size_t place = std::ssize(resident_) < capacity_ ? resident_.size() : Evict();
      resident_.resize(std::max(resident_.size(), place + 1));
      resident_[place] = id;
      block.place = place;
      block.is_resident = true;
    }
    block.used_at = ++now_;
    // A few stay whatever their rank, or nothing would be learned of old ages.
    explorers_ -= block.is_explorer ? 1 : 0;
    block.is_explorer = explorers_ < capacity_ / 100 && random_() % 32 == 0;
    explorers_ += block.is_explorer ? 1 : 0;
    if (now_ % kAccessesPerUpdate == 0) UpdateDensities();
  }

  void Link(uint32_t block, uint32_t next) override { next_[block] = next; }

 private:
  static constexpr uint32_t kNoNext = UINT32_MAX;
  static constexpr int kAges = 2047;
  static constexpr int kClasses = 12;
  static constexpr int kSamples = 64;
  static constexpr int64_t kAccessesPerUpdate = 8192;
  static constexpr double kDecay = 0.9;

  struct Block {
    int64_t used_at = 0;
    size_t place = 0;   // In resident_.
    int age_class = 0;  // 0 until it is hit.
    bool is_resident = false;
    bool is_explorer = false;
  };

  struct Counts {
    double hits = 0;
    double evictions = 0;
    double density = 0;
  };
  using AgeClass = std::array<Counts, kAges>;

  int AgeOf(const Block& block) const {
    return static_cast<int>(std::min<int64_t>((now_ - block.used_at) / age_unit_, kAges - 1));
  }

  Counts& CountsOf(const Block& block) { return classes_[block.age_class][AgeOf(block)]; }

  // Among equals the oldest goes, which leaves fewer holes in a prefix than chance would.
  std::pair<double, int64_t> Rank(const Block& block) {
    if (AgeOf(block) == kAges - 1) return {-1, block.used_at};
    return {CountsOf(block).density + (block.is_explorer ? 2 : 0), block.used_at};
  }

  // Returns the place that it had.
  size_t Evict() {
    size_t victim = 0;
    std::pair<double, int64_t> lowest(INFINITY, 0);
    for (int sample = 0; sample < kSamples; ++sample) {
      const size_t place = random_() % resident_.size();
      if (const auto rank = Rank(blocks_[resident_[place]]); rank < lowest) {
        lowest = rank;
        victim = place;
      }
    }
    // A sample's victim would leave a hole in its prefix, so the end of that goes in its place.
    for (uint32_t id = next_[resident_[victim]]; id != kNoNext && Has(id); id = next_[id]) {
      victim = blocks_[id].place;
    }
    Block& block = blocks_[resident_[victim]];
    ++CountsOf(block).evictions;
    explorers_ -= block.is_explorer ? 1 : 0;
    block = {};
    return victim;
  }

  void UpdateDensities() {
    for (AgeClass& each : classes_) {
      double hits = 0;
      double lives = 0;
      double time_left = 0;
      for (Counts& counts : std::views::reverse(each)) {
        hits += counts.hits;
        lives += counts.hits + counts.evictions;
        time_left += lives;
        counts = {counts.hits * kDecay, counts.evictions * kDecay,
                  lives > 0 ? hits / time_left : 0};
      }
    }
  }

  const int64_t capacity_;
  const int64_t age_unit_;
  std::vector<Block> blocks_;
  std::vector<uint32_t> next_;  // [block]
  std::vector<uint32_t> resident_;
  std::array<AgeClass, kClasses> classes_;
  int64_t now_ = 0;
  int64_t explorers_ = 0;
  std::minstd_rand random_{1};  // NOLINT(bugprone-random-generator-seed)
};

constexpr uint32_t kCheckedCapacity = 500;
constexpr uint32_t kCheckedBlocks = 10 * kCheckedCapacity;

// Returns the share that hit, of so many passes over [begin, end).
double Scan(BaselineCache& cache, uint32_t begin, uint32_t end, int passes = 1) {
  double hits = 0;
  for (int pass = 0; pass < passes; ++pass) {
    for (uint32_t block = begin; block < end; ++block) {
      hits += cache.Has(block) ? 1 : 0;
      cache.Access(block);
    }
  }
  return hits / passes / (end - begin);
}

void CheckFillsItsCapacity(BaselineCache& cache) {
  std::minstd_rand random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int access = 0; access < 50'000; ++access) {
    const size_t bound = 1 + random() % kCheckedBlocks;
    cache.Access(static_cast<uint32_t>(random() % bound));
  }
  const auto has = [&](uint32_t block) { return cache.Has(block); };
  KVKEEP_CHECK(std::ranges::count_if(std::views::iota(0U, kCheckedBlocks), has) ==
               kCheckedCapacity);
}

// Quick demotion: beside blocks that are used again, one that is not lasts a tenth of the cache.
void CheckS3Fifo() {
  S3Fifo cache(kCheckedCapacity, kCheckedBlocks, 2);
  Scan(cache, 0, 450, 3);
  Scan(cache, 1000, 1051);
  KVKEEP_CHECK(!cache.Has(1000) && cache.Has(1001));
  Scan(cache, 2000, kCheckedBlocks);
  KVKEEP_CHECK(Scan(cache, 0, 450) == 1);
}

// A scan does not flush what was used twice, and yet the cache adapts when only recency counts.
void CheckArc() {
  Arc cache(kCheckedCapacity, kCheckedBlocks);
  Scan(cache, 0, 400, 2);
  Scan(cache, 1000, 3000);
  KVKEEP_CHECK(Scan(cache, 0, 400) == 1);
  double hits = 0;
  for (uint32_t begin = 3000; begin < 4600; begin += 200) hits = Scan(cache, begin, begin + 200, 2);
  KVKEEP_CHECK(hits == 0.5);
}

// On a loop that does not fit, where LRU never hits, LIRS keeps its LIR blocks from the first pass.
void CheckLirs() {
  Lirs cache(kCheckedCapacity, kCheckedBlocks);
  Scan(cache, 0, 1000);
  KVKEEP_CHECK(Scan(cache, 0, 1000, 5) == 0.495);
}

// LHD has no such cliff either, once it has learned. Optimal would have half.
void CheckLhd() {
  const auto cache = std::make_unique<Lhd>(kCheckedCapacity, kCheckedBlocks, 32);
  Scan(*cache, 0, 1000, 100);
  KVKEEP_CHECK(Scan(*cache, 0, 1000, 20) > 0.4);
}

template <typename Cache, auto... kSettings>
std::unique_ptr<BaselineCache> MakeCache(int64_t capacity, size_t num_blocks) {
  return std::make_unique<Cache>(capacity, num_blocks, kSettings...);
}

}  // namespace

std::vector<Baseline> Baselines() {
  return {{"S3-FIFO", {MakeCache<S3Fifo, 1>, MakeCache<S3Fifo, 2>}},
          {"ARC", {MakeCache<Arc>}},
          {"LIRS", {MakeCache<Lirs>}},
          {"LHD", {MakeCache<Lhd, 32>, MakeCache<Lhd, 1>}}};
}

void CheckBaselines() {
  for (const Baseline& baseline : Baselines()) {
    for (const Baseline::Make& make : baseline.variants) {
      CheckFillsItsCapacity(*make(kCheckedCapacity, kCheckedBlocks));
    }
  }
  CheckS3Fifo();
  CheckArc();
  CheckLirs();
  CheckLhd();
}

}  // namespace kvkeep
