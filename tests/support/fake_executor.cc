#include "support/fake_executor.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "lib/base/check.h"
#include "lib/cache/drop_schedule.h"
#include "support/fake_state.h"

namespace kvkeep {
namespace {

// Every word of a position's KV in a layer holds the same hash.
std::span<uint64_t> Words(const Layout& layout, const LayerPlacement& layer,
                          const StepSequence& sequence, int32_t position) {
  const PageTable& table = sequence.page_tables[layer.group];
  const size_t index = position / layout.block_tokens();
  KVKEEP_CHECK(index < table.size() && table[index] != nullptr);
  const int64_t count =
      (index == 0 ? layer.shape.first_block_bytes_per_token() : layer.shape.bytes_per_token()) / 8;
  auto* words = reinterpret_cast<uint64_t*>(
      table[index] + (index == 0 ? layer.first_offset_bytes : layer.offset_bytes));
  return {words + position % layout.block_tokens() * count, static_cast<size_t>(count)};
}

// A layer in which `position` sees the position before it, or null.
const LayerPlacement* LayerThatLooksBack(const Layout& layout, int32_t position) {
  const auto layer = std::ranges::find_if(layout.layers(), [&](const LayerPlacement& candidate) {
    return candidate.shape.span.FirstVisible(position) < position;
  });
  return layer == layout.layers().end() ? nullptr : &*layer;
}

// Hashes `kv(layer, position)` over all that `last` sees, but for blocks that are `hidden`.
template <typename Hidden, typename Kv>
uint64_t HashVisible(const Layout& layout, int32_t last, const Hidden& hidden, const Kv& kv) {
  uint64_t hash = 0;
  for (const LayerPlacement& layer : layout.layers()) {
    for (int32_t position = layer.shape.span.FirstVisible(last); position <= last; ++position) {
      if (!hidden(layer.group, position / layout.block_tokens()))
        hash = MixHash(hash, kv(layer, position));
    }
  }
  return hash;
}

// Of the blocks that `position` would see if they were not `hidden`. 0 if there are none.
template <typename Hidden>
uint64_t HashHoles(const Layout& layout, int32_t position, const Hidden& hidden) {
  uint64_t hash = 0;
  for (int32_t group = 0; group < std::ssize(layout.groups()); ++group) {
    const int32_t first = layout.groups()[group].span.FirstVisible(position);
    const int32_t end = position / layout.block_tokens();
    for (int32_t index = first / layout.block_tokens(); index < end; ++index) {
      if (hidden(group, index)) hash = MixHash(hash, index);
    }
  }
  return hash;
}

auto HolesOf(const StepSequence& sequence) {
  return
      [&](int32_t group, int32_t index) { return sequence.page_tables[group][index] == nullptr; };
}

float RatingOf(uint64_t kv) { return static_cast<float>(1 + kv % 16); }  // With many ties.

// Applies the drop at the position that follows `kvs`.
void Drop(const Layout& layout, const DropSchedule& schedule, std::span<const uint64_t> kvs,
          std::vector<bool>& dropped) {
  const auto position = static_cast<int32_t>(kvs.size());
  const int32_t end = position / layout.block_tokens() - schedule.window_blocks();
  std::set<std::pair<float, int32_t>> order;
  for (int32_t index = schedule.sink_blocks(); index < end; ++index) {
    const int32_t last = (index + 1) * layout.block_tokens() - 1;
    const bool seen = std::ranges::any_of(layout.groups(), [&](const LayerGroup& group) {
      return group.span.FirstVisible(position) <= last;
    });
    if (!dropped[index]) order.emplace(seen && schedule.chooses() ? RatingOf(kvs[last]) : 0, index);
  }
  for (int32_t count = 0; count < schedule.drop_blocks(); ++count) {
    dropped[order.extract(order.begin()).value().second] = true;
  }
}

Layout LayoutOf(const LayerShape& shape, const std::vector<AttentionSpan>& spans,
                int32_t block_tokens) {
  std::vector<LayerShape> layers(spans.size(), shape);
  for (size_t layer = 0; layer < spans.size(); ++layer) layers[layer].span = spans[layer];
  return Layout::Create(layers, block_tokens).value();
}

uint64_t SeedOf(const ModelInfo& info) {
  uint64_t seed = 0;
  for (const char letter : info.identity + info.kv_constants) seed = MixHash(seed, letter);
  return seed;
}

}  // namespace

Layout FakeLayout(const std::vector<AttentionSpan>& spans, int32_t block_tokens,
                  int32_t bytes_per_token) {
  return LayoutOf({.kv_heads = bytes_per_token / 8, .key_dim = 2, .value_dim = 2}, spans,
                  block_tokens);
}

Layout QuantisedFakeLayout(const std::vector<AttentionSpan>& spans, int32_t block_tokens) {
  return LayoutOf(
      {.kv_heads = 6, .key_dim = 16, .value_dim = 16, .format = {KvType::kInt4, KvType::kInt4}},
      spans, block_tokens);
}

Layout HybridFakeLayout(const std::vector<int64_t>& state_bytes, const Layout& attention,
                        int64_t max_state_block_bytes) {
  std::vector<LayerShape> layers(attention.layers().size());
  std::ranges::transform(attention.layers(), layers.begin(), &LayerPlacement::shape);
  return Layout::Create(layers, attention.block_tokens(), state_bytes, max_state_block_bytes)
      .value();
}

Layout RecurrentFakeLayout(const std::vector<int64_t>& state_bytes, int32_t block_tokens,
                           int64_t max_state_block_bytes) {
  return Layout::Create({}, block_tokens, state_bytes, max_state_block_bytes).value();
}

FakeExecutor::FakeExecutor(Layout layout, std::string identity)
    : info_{.layout = std::move(layout),
            .vocab_size = kVocabSize,
            .max_model_len = 8192,
            .max_step_tokens = 4096,
            .max_step_sequences = 256,
            .identity = std::move(identity),
            .numerics_id = "fake",
            .rating_id = "fake",
            .max_logit_rows = 4096} {
  seed_ = SeedOf(info_);
}

Status FakeExecutor::AdoptKvConstants(std::string_view constants) {
  if (constants == "unusable") return Executor::AdoptKvConstants(constants);
  info_.kv_constants = constants;
  seed_ = SeedOf(info_);
  return {};
}

Result<std::vector<std::span<const float>>> FakeExecutor::Execute(
    std::span<const StepSequence> step) {
  last_step_.clear();
  logits_.clear();
  statuses_.clear();
  CheckStatePages(info_.layout, step);
  // As in a real model, every sequence writes before any reads.
  for (const StepSequence& sequence : step) {
    last_step_.push_back({sequence.first_position, static_cast<int32_t>(sequence.tokens.size())});
    Write(sequence);
  }
  const bool step_fails = std::exchange(fail_next_step_, false);
  for (const StepSequence& sequence : step) {
    const std::vector<uint64_t> states = AdvanceState(sequence);
    const bool overflows = std::ranges::count(sequence.tokens, overflowing_token_) > 0;
    const bool has_nan = sequence.wants_logits && sequence.tokens.back() == nan_logit_.first;
    statuses_.push_back(overflows ? Fail(ErrorCode::kUnsupported, "planned overflow") : Status());
    if (step_fails || overflows || has_nan) SpoilFakeState(info_.layout, sequence);
    if (!sequence.wants_logits) continue;
    KVKEEP_CHECK(sequence.logit_rows <= info_.max_logit_rows);
    for (size_t row = states.size() - sequence.logit_rows; row < states.size(); ++row) {
      const uint64_t visible =
          ReadVisible(sequence, sequence.first_position + static_cast<int32_t>(row));
      logits_.emplace_back(kVocabSize)[(visible ^ states[row]) % kVocabSize] = 1;
    }
    if (has_nan) logits_.back()[nan_logit_.second] = NAN;
  }
  if (step_fails) return Fail(ErrorCode::kInternal, "planned failure");
  return std::vector<std::span<const float>>(logits_.begin(), logits_.end());
}

std::vector<float> FakeExecutor::RateBlocks(std::span<const PageTable> page_tables) {
  const Layout& layout = info_.layout;
  std::vector<float> ratings(page_tables.front().size());
  for (int32_t index = 0; index < std::ssize(ratings); ++index) {
    const auto layer = std::ranges::find_if(layout.layers(), [&](const LayerPlacement& candidate) {
      return page_tables[candidate.group][index] != nullptr;
    });
    if (layer == layout.layers().end()) continue;
    const int32_t last = (index + 1) * layout.block_tokens() - 1;
    ratings[index] = RatingOf(Words(layout, *layer, {.page_tables = page_tables}, last).front());
  }
  return ratings;
}

std::vector<Token> FakeExecutor::Expected(std::vector<Token> prompt, int32_t count,
                                          const ContextBound& bound) const {
  const Layout& layout = info_.layout;
  const size_t prompt_tokens = prompt.size();
  const DropSchedule schedule(bound, layout.block_tokens(), info_.rating_id);
  std::vector<bool> dropped(layout.BlocksFor(static_cast<int32_t>(prompt_tokens) + count));
  const auto hidden = [&](int32_t, int32_t index) -> bool { return dropped[index]; };
  std::vector<uint64_t> kvs;
  uint64_t state = layout.has_state() ? seed_ : 0;
  for (int32_t position = 0, drops = 0; prompt.size() < prompt_tokens + count; ++position) {
    if (position == schedule.PositionOf(drops)) {
      Drop(layout, schedule, kvs, dropped);
      ++drops;
    }
    const uint64_t previous = LayerThatLooksBack(layout, position) ? kvs.back() : 0;
    const uint64_t holes = drops > 0 ? HashHoles(layout, position, hidden) : 0;
    kvs.push_back(NextKv(previous + holes, prompt[position], position));
    if (layout.has_state()) state = MixHash(state, prompt[position]);
    if (kvs.size() < prompt.size()) continue;
    const uint64_t hash = HashVisible(layout, position, hidden,
                                      [&](const LayerPlacement&, int32_t at) { return kvs[at]; });
    prompt.push_back(static_cast<Token>((hash ^ state) % kVocabSize));
  }
  return {prompt.begin() + prompt_tokens, prompt.end()};
}

uint64_t FakeExecutor::NextKv(uint64_t previous, Token token, int32_t position) const {
  return MixHash(MixHash(previous ^ seed_, token), position);
}

void FakeExecutor::Write(const StepSequence& sequence) const {
  const Layout& layout = info_.layout;
  int32_t position = sequence.first_position;
  for (const Token token : sequence.tokens) {
    const LayerPlacement* source = LayerThatLooksBack(layout, position);
    const uint64_t previous = source ? Words(layout, *source, sequence, position - 1).front() : 0;
    const uint64_t holes = HashHoles(layout, position, HolesOf(sequence));
    for (const LayerPlacement& layer : layout.layers()) {
      std::ranges::fill(Words(layout, layer, sequence, position),
                        NextKv(previous + holes, token, position));
    }
    ++position;
  }
}

std::vector<uint64_t> FakeExecutor::AdvanceState(const StepSequence& sequence) const {
  std::vector<uint64_t> hashes(sequence.tokens.size());
  if (!info_.layout.has_state()) return hashes;
  uint64_t hash = ReadFakeState(info_.layout, seed_, sequence);
  for (size_t i = 0; i < hashes.size(); ++i) hashes[i] = hash = MixHash(hash, sequence.tokens[i]);
  WriteFakeState(info_.layout, seed_, sequence, hash);
  return hashes;
}

uint64_t FakeExecutor::ReadVisible(const StepSequence& sequence, int32_t last) const {
  return HashVisible(
      info_.layout, last, HolesOf(sequence), [&](const LayerPlacement& layer, int32_t at) {
        const std::span<uint64_t> words = Words(info_.layout, layer, sequence, at);
        const bool all_equal = std::equal(words.begin() + 1, words.end(), words.begin());
        return all_equal ? words.front() : 0;
      });
}

}  // namespace kvkeep
