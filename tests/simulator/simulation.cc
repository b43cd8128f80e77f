#include "simulator/simulation.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <memory>

namespace kvkeep {

using std::chrono::milliseconds;

Simulation::Simulation(uint32_t seed, Coverage& coverage)
    : random_(seed), coverage_(coverage), model_(ChooseLayout()) {
  model_.mutable_info().max_model_len = kContext;
  for (auto* storage : {&tiers_.disk, &tiers_.remote}) {
    if (Below(2) == 0) *storage = std::make_shared<FakeStorage>();
  }
  if (tiers_.disk && seed % 3 == 0) {
    tiers_.disk->max_blocks = 10 + seed % 100;
    disk_was_damaged_ = true;  // It may evict the tokens of blocks that it keeps.
  }
}

Layout Simulation::ChooseLayout() {
  Layout attention = ChooseAttention();
  if (Below(2) == 0) return attention;
  // From less than a block of attention layers to as much as a whole sequence's.
  const int32_t most_bytes = Below(2) == 0 ? 1000 : 20'000;
  std::vector<int64_t> state_bytes(1 + Below(4));
  for (int64_t& bytes : state_bytes) bytes = 16 + Below(most_bytes);
  const int64_t max_block_bytes =
      Below(2) == 0 ? kMaxStateBlockBytes : std::ranges::max(state_bytes);
  if (Below(3) > 0) return HybridFakeLayout(state_bytes, attention, max_block_bytes);
  return RecurrentFakeLayout(state_bytes, attention.block_tokens(), max_block_bytes);
}

Layout Simulation::ChooseAttention() {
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

int64_t Simulation::AnyBytesFor(int32_t tokens) {
  const int32_t more_states = Below(4) == 0 ? 0 : Below(12);
  return BytesFor(tokens, layout()) + more_states * layout().StateBytes();
}

int64_t Simulation::AnyRamBytes() {
  if (Below(2) == 0) return 0;
  const int64_t bytes = AnyBytesFor(1 + Below(300));
  return bytes - (Below(4) == 0 && !layout().groups().empty() ? layout().StateBytes() : 0);
}

int64_t Simulation::AnyQuotaBytes() {
  if (Below(2) == 0) return 0;
  const int64_t bytes = AnyBytesFor(1 + Below(100));
  return bytes - (Below(4) == 0 ? layout().StateBytes() / 2 : 0);
}

void Simulation::DisturbTiers(int32_t fault, FakeIo& io) {
  for (auto* delay : {&io.lookup_delay, &io.read_delay, &io.write_delay}) {
    if (Below(10) == 0) *delay = milliseconds(Below(2) == 0 ? 0 : Below(400));
  }
  // Reads that end just after their load was given up, when its pages are in use again.
  if (fault > 9) io.read_delay = TierOptions().timeout + milliseconds(20 + Below(100));
  const std::shared_ptr<FakeStorage>& storage = Below(2) == 0 ? tiers_.disk : tiers_.remote;
  if (!storage) return;
  disk_was_damaged_ = disk_was_damaged_ || (fault == 5 && storage == tiers_.disk);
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

void Simulation::Note(const std::string& thing, int64_t count) {
  coverage_[thing + (layout().has_state() ? ", with state" : "")] += count;
}

void Simulation::NoteHit(int32_t cached_tokens) {
  if (!layout().has_state() || cached_tokens == 0) return;
  ++coverage_[layout().groups().empty() ? "hits with no attention layer" : "hits of a hybrid"];
  coverage_["hits of several state groups"] += layout().state_groups().size() > 1 ? 1 : 0;
}

void Simulation::NoteTiers(const std::vector<TierStats>& tiers) {
  for (const TierStats& tier : tiers) {
    Note("hits in " + tier.name, tier.hit_blocks);
    if (tier.name == "disk") coverage_["evictions from a full disk"] += tier.evicted_blocks;
    if (tier.name != "ram") Note("misses in " + tier.name, tier.missed_blocks);
  }
}

void Simulation::CheckNothingOutlives(milliseconds ttl, FakeIo& io) {
  const std::string cause = ttl.count() > 0 ? "expiry" : "erasure";
  Note("bytes cleared by " + cause, BytesInMemory());
  if (ttl.count() > 0) {
    io.now += ttl + milliseconds(1);
  } else {
    for (const char* tenant : {"a", "b"}) Erase(tenant);
  }
  EXPECT_EQ(BytesInMemory(), 0) << "blocks outlived their " << cause;
}

}  // namespace kvkeep
