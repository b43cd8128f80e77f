#include "lib/store/socket/message.h"

#include <algorithm>
#include <array>

namespace kvkeep::ipc {
namespace {

constexpr std::array kTierCounts = {
    &TierStats::capacity_bytes,   &TierStats::stored_bytes,   &TierStats::pending_blocks,
    &TierStats::hit_blocks,       &TierStats::hit_bytes,      &TierStats::missed_blocks,
    &TierStats::bypassed_blocks,  &TierStats::loads,          &TierStats::written_bytes,
    &TierStats::unwritten_blocks, &TierStats::evicted_blocks, &TierStats::errors,
    &TierStats::pending_erasures};

}  // namespace

Encoder& Encoder::AddTexts(std::span<const std::string> texts) {
  Add<uint64_t>(texts.size());
  for (const std::string& text : texts) AddText(text);
  return *this;
}

Encoder& Encoder::AddStatus(const Status& status) {
  Add(status.has_value());
  return status ? *this : Add(status.error().code).AddText(status.error().message);
}

Encoder& Encoder::AddTierStats(std::span<const TierStats> tiers) {
  Add<uint64_t>(tiers.size());
  for (const TierStats& tier : tiers) {
    AddText(tier.name).Add(tier.load_seconds);
    for (const auto count : kTierCounts) Add(tier.*count);
  }
  // Last, since a peer of an earlier release neither sends nor reads these.
  for (const TierStats& tier : tiers) Add(tier.declined_blocks);
  return *this;
}

std::string Decoder::TakeText() {
  std::string text(TakeCount(1), '\0');
  CopyTo(text.data(), text.size());
  return text;
}

std::vector<std::string> Decoder::TakeTexts() {
  std::vector<std::string> texts(TakeCount(sizeof(uint64_t)));
  for (std::string& text : texts) text = TakeText();
  return texts;
}

Status Decoder::TakeStatus() {
  if (TakeFlag()) return {};
  const auto code = std::min(Take<uint32_t>(), static_cast<uint32_t>(ErrorCode::kInternal));
  return Fail(static_cast<ErrorCode>(code), TakeText());
}

std::vector<TierStats> Decoder::TakeTierStats() {
  std::vector<TierStats> tiers(TakeCount(kTierCounts.size() * sizeof(int64_t)));
  for (TierStats& tier : tiers) {
    tier.name = TakeText();
    tier.load_seconds = Take<double>();
    for (const auto count : kTierCounts) tier.*count = Take<int64_t>();
  }
  if (position_ == bytes_.size()) return tiers;
  for (TierStats& tier : tiers) tier.declined_blocks = Take<int64_t>();
  return tiers;
}

size_t Decoder::TakeCount(size_t min_item_bytes) {
  const auto count = Take<uint64_t>();
  whole_ = whole_ && count <= (bytes_.size() - position_) / min_item_bytes;
  return whole_ ? count : 0;
}

void Decoder::CopyTo(void* destination, size_t size) {
  whole_ = whole_ && size <= bytes_.size() - position_;
  if (!whole_ || size == 0) return;
  std::memcpy(destination, bytes_.data() + position_, size);
  position_ += size;
}

}  // namespace kvkeep::ipc
