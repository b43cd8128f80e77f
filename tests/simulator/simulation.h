// The shipped KV manager on fake KV, fake stores and a fake clock: under Engine, and under a
// PagedCache that is driven as a user's own loop would drive it.
//
// One seed picks the model (dense, hybrid or recurrent), the options, the load and the faults:
// cancels, forks, swaps, failed steps, erasures, resets, expiry, slow and corrupt reads, full and
// absent stores, and restarts. At the end the faults heal, every reply must end, and nothing may
// outlive its TTL or its tenant's erasure. Failures are GoogleTest's, or a broken invariant's
// abort.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "support/fake_engine.h"

namespace kvkeep {

// How often each thing of interest happened, so that a caller can tell that the seeds reach it.
using Coverage = std::map<std::string, int64_t>;

void SimulateEngine(uint32_t seed, Coverage& coverage);
void SimulatePagedCache(uint32_t seed, Coverage& coverage);

// What the two have in common: the model, the stores and their faults.
class Simulation {
 public:
  static constexpr int32_t kContext = 200;

  Simulation(uint32_t seed, Coverage& coverage);
  virtual ~Simulation() = default;

 protected:
  // Counts itself in `erasures_`.
  virtual void Erase(const std::string& tenant) = 0;
  // Those cached in the pool and the RAM tier, as of now.
  virtual int64_t BytesInMemory() = 0;

  // Never draw twice where C++ leaves the order open, or a seed would depend on the compiler.
  int32_t Below(size_t limit) { return static_cast<int32_t>(random_() % limit); }
  std::string AnyTenant() { return Below(2) == 0 ? "a" : "b"; }
  const Layout& layout() const { return model_.info().layout; }
  // What holds `tokens`, and with recurrent layers from one state to a dozen.
  int64_t AnyBytesFor(int32_t tokens);
  // Either may be none. With recurrent layers, either may be too small for a checkpoint.
  int64_t AnyRamBytes();
  int64_t AnyQuotaBytes();
  // Prompts may share blocks only if this is equal.
  std::string ScopeOf(const std::string& tenant, const std::string& salt) {
    return tenant + std::to_string(erasures_[tenant]) + salt;
  }

  // A `fault` from 2 to 5 befalls one store, and any other heals it. From 10 on, reads are late.
  void DisturbTiers(int32_t fault, FakeIo& io);
  void Heal(FakeIo& io);
  // Before a restart, so that blocks which wait to be written are lost, as in a crash.
  void MaybeFillStores();
  // Counts a thing that must be reached with recurrent state, and also without.
  void Note(const std::string& thing, int64_t count = 1);
  void NoteHit(int32_t cached_tokens);
  void NoteTiers(const std::vector<TierStats>& tiers);
  // Once no block is held: lets the TTL pass, or with none erases every tenant.
  void CheckNothingOutlives(std::chrono::milliseconds ttl, FakeIo& io);

  template <typename Stats>
  static int64_t BytesInMemoryOf(const Stats& stats) {
    const bool has_ram = !stats.tiers.empty() && stats.tiers.front().name == "ram";
    return stats.cached_bytes + (has_ram ? stats.tiers.front().stored_bytes : 0);
  }

  std::mt19937 random_;
  Coverage& coverage_;
  FakeExecutor model_;
  FakeTiers tiers_;
  std::map<std::string, int32_t> erasures_;
  bool disk_was_damaged_ = false;

 private:
  Layout ChooseLayout();
  Layout ChooseAttention();
};

}  // namespace kvkeep
