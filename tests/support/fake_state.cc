#include "support/fake_state.h"

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <set>
#include <vector>

#include "lib/base/check.h"

namespace kvkeep {
namespace {

// The hash, and then a stamp over and over, but for one word of each page that has its offset too.
// It copies in bulk, since a state may be as large as a real one in a build with no optimisation.
void FillLayer(std::span<std::byte> bytes, uint64_t hash, uint64_t model, int32_t position,
               size_t layer) {
  constexpr size_t kWord = sizeof(uint64_t);
  constexpr size_t kPageBytes = 4096;
  KVKEEP_CHECK(bytes.size() >= 2 * kWord);
  const uint64_t stamp = MixHash(MixHash(MixHash(hash, model), position), layer);
  std::memcpy(bytes.data(), &stamp, kWord);
  for (size_t done = kWord; done < bytes.size(); done *= 2) {
    std::memcpy(&bytes[done], bytes.data(), std::min(done, bytes.size() - done));
  }
  for (size_t offset = 0; offset + kWord <= bytes.size(); offset += kPageBytes) {
    const uint64_t word = offset == 0 ? hash : MixHash(stamp, offset);
    std::memcpy(&bytes[offset], &word, kWord);
  }
}

std::span<std::byte> AfterOf(const StepSequence& sequence, const StatePlacement& layer) {
  return {sequence.states[layer.group].after + layer.offset_bytes,
          static_cast<size_t>(layer.bytes)};
}

}  // namespace

void CheckStatePages(const Layout& layout, std::span<const StepSequence> step) {
  std::set<const std::byte*> written;
  for (const StepSequence& sequence : step) {
    KVKEEP_CHECK(sequence.states.size() == layout.state_groups().size());
    for (const auto& [before, after] : sequence.states) {
      KVKEEP_CHECK((before == nullptr) == (sequence.first_position == 0));
      KVKEEP_CHECK(after != nullptr && written.insert(after).second);
    }
  }
  for (const StepSequence& sequence : step) {
    for (const auto& [before, after] : sequence.states) {
      KVKEEP_CHECK(before == after || !written.contains(before));
    }
  }
}

uint64_t ReadFakeState(const Layout& layout, uint64_t model, const StepSequence& sequence) {
  if (sequence.first_position == 0) return model;
  uint64_t hash = 0;
  std::memcpy(&hash, sequence.states.front().before, sizeof(hash));
  std::vector<std::byte> expected;
  for (size_t index = 0; index < layout.state_layers().size(); ++index) {
    const StatePlacement& layer = layout.state_layers()[index];
    expected.resize(layer.bytes);
    FillLayer(expected, hash, model, sequence.first_position, index);
    const std::byte* state = sequence.states[layer.group].before + layer.offset_bytes;
    KVKEEP_CHECK(std::memcmp(state, expected.data(), expected.size()) == 0);
  }
  return hash;
}

void WriteFakeState(const Layout& layout, uint64_t model, const StepSequence& sequence,
                    uint64_t hash) {
  const int32_t end = sequence.first_position + static_cast<int32_t>(sequence.tokens.size());
  for (size_t index = 0; index < layout.state_layers().size(); ++index) {
    FillLayer(AfterOf(sequence, layout.state_layers()[index]), hash, model, end, index);
  }
}

void SpoilFakeState(const Layout& layout, const StepSequence& sequence) {
  for (const StatePlacement& layer : layout.state_layers()) {
    const std::span<std::byte> bytes = AfterOf(sequence, layer);
    std::memset(bytes.data(), 0xa5, bytes.size());
  }
}

}  // namespace kvkeep
