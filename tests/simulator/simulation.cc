#include "simulator/simulation.h"

#include <gtest/gtest.h>

#include <memory>

namespace kvkeep {

using std::chrono::milliseconds;

Simulation::Simulation(uint32_t seed, Coverage& coverage)
    : random_(seed), coverage_(coverage), model_(ChooseLayout()) {
  model_.mutable_info().max_model_len = kContext;
  for (auto* storage : {&tiers_.disk, &tiers_.remote}) {
    if (Below(2) == 0) *storage = std::make_shared<FakeStorage>();
  }
}

Layout Simulation::ChooseLayout() {
  using Kind = AttentionSpan::Kind;
  std::vector<AttentionSpan> spans;
  for (int32_t groups = 1 + Below(3); groups > 0; --groups) {
    // A model whose layers are all chunked rightly needs no block at a chunk's start.
    const auto kind = static_cast<Kind>(Below(spans.empty() ? 2 : 3));
    // Equal spans make a group of several layers, and so blocks of unequal sizes.
    const int32_t layers = 1 + Below(2);
    spans.insert(spans.end(), layers, {kind, kind == Kind::kFull ? 0 : 2 + Below(70)});
  }
  const int32_t block_tokens = 16 << Below(2);
  const int32_t sizes = Below(4);
  if (sizes == 1) return QuantisedFakeLayout(spans, block_tokens);
  return FakeLayout(spans, block_tokens, sizes == 0 ? 256 : 8);
}

void Simulation::DisturbTiers(int32_t fault, FakeIo& io) {
  for (auto* delay : {&io.lookup_delay, &io.read_delay, &io.write_delay}) {
    if (Below(10) == 0) *delay = milliseconds(Below(2) == 0 ? 0 : Below(400));
  }
  // Reads that end just after their load was given up, when its pages are in use again.
  if (fault > 9) io.read_delay = TierOptions().timeout + milliseconds(20 + Below(100));
  const std::shared_ptr<FakeStorage>& storage = Below(2) == 0 ? tiers_.disk : tiers_.remote;
  if (!storage) return;
  storage->down = fault == 2;
  storage->full = fault == 3;
  storage->reads_find_nothing = fault == 4;
  // Stored names are random, so choosing blocks by their order would not follow from the seed.
  for (auto& [id, entry] : storage->blocks) {
    if (fault == 5 && entry.serial % 3 == 0) entry.payload[entry.serial % 128] ^= std::byte{1};
  }
}

void Simulation::Heal(FakeIo& io) {
  io.lookup_delay = io.read_delay = io.write_delay = {};
  for (const auto& storage : {tiers_.disk, tiers_.remote}) {
    if (storage) storage->down = storage->full = storage->reads_find_nothing = false;
  }
}

void Simulation::MaybeFillStores() {
  for (const auto& storage : {tiers_.disk, tiers_.remote}) {
    if (storage) storage->full = Below(2) == 0;
  }
}

void Simulation::NoteTiers(const std::vector<TierStats>& tiers) {
  for (const TierStats& tier : tiers) {
    coverage_["hits in " + tier.name] += tier.hit_blocks;
    if (tier.name != "ram") coverage_["misses in " + tier.name] += tier.missed_blocks;
  }
}

void Simulation::CheckNothingOutlives(milliseconds ttl, FakeIo& io) {
  const std::string cause = ttl.count() > 0 ? "expiry" : "erasure";
  coverage_["bytes cleared by " + cause] += BytesInMemory();
  if (ttl.count() > 0) {
    io.now += ttl + milliseconds(1);
  } else {
    for (const char* tenant : {"a", "b"}) Erase(tenant);
  }
  EXPECT_EQ(BytesInMemory(), 0) << "blocks outlived their " << cause;
}

}  // namespace kvkeep
