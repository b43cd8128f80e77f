#include "lib/store/remote/slot_map.h"

#include <algorithm>
#include <array>
#include <cstdint>

namespace kvkeep::remote {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds kStallBackoff{2};

// CRC-16/XMODEM, which the cluster specification names.
constexpr std::array<uint16_t, 256> kCrcTable = [] {
  std::array<uint16_t, 256> table{};
  for (unsigned byte = 0; byte < table.size(); ++byte) {
    unsigned crc = byte << 8;
    for (int bit = 0; bit < 8; ++bit) crc = (crc << 1) ^ ((crc & 0x8000) != 0 ? 0x1021 : 0);
    table[byte] = static_cast<uint16_t>(crc);
  }
  return table;
}();

// A node that does not know its own address gives none, and means "where you reached me".
std::optional<Endpoint> NodeAt(std::string_view host, int64_t port, const Endpoint& sender) {
  return MakeEndpoint(host.empty() ? sender.host : host, port);
}

// Each range is [first slot, last slot, [host, port, ...], replicas...].
bool ParseRanges(const Reply& ranges, const Endpoint& sender,
                 std::vector<std::shared_ptr<const Endpoint>>& owners) {
  int64_t num_assigned = 0;
  for (const Reply& range : ranges.elements) {
    if (range.elements.size() < 3 || range.elements[2].elements.size() < 2) return false;
    const int64_t first = range.elements[0].integer;
    const int64_t last = range.elements[1].integer;
    if (first < 0 || first > last || last >= kNumSlots) return false;
    num_assigned += last - first + 1;
    // Ranges that overlap could otherwise cost any amount of time.
    if (num_assigned > kNumSlots) return false;
    const std::vector<Reply>& primary = range.elements[2].elements;
    const auto node = NodeAt(primary[0].text, primary[1].integer, sender);
    if (!node) return false;
    owners.resize(kNumSlots);
    std::fill(owners.begin() + first, owners.begin() + last + 1, std::make_shared<Endpoint>(*node));
  }
  return num_assigned > 0;
}

}  // namespace

int SlotOf(std::string_view key) {
  uint16_t crc = 0;
  for (const unsigned char byte : key) crc = (crc << 8) ^ kCrcTable[(crc >> 8) ^ byte];
  return crc % kNumSlots;
}

std::optional<Redirect> ParseRedirect(const Reply& reply, const Endpoint& sender) {
  const bool moved = reply.IsError("MOVED ");
  if (!moved && !reply.IsError("ASK ")) return std::nullopt;
  // "<slot> <host>:<port>", in which an IPv6 host has no brackets.
  const std::string_view text = reply.text.substr(reply.text.find(' ') + 1);
  const size_t space = text.find(' ');
  const size_t colon = text.rfind(':');
  if (colon == std::string_view::npos || space > colon) return std::nullopt;
  const int slot = ParseNumber(text.substr(0, space)).value_or(kNumSlots);
  const auto node = NodeAt(text.substr(space + 1, colon - space - 1),
                           ParseNumber(text.substr(colon + 1)).value_or(0), sender);
  if (slot >= kNumSlots || !node) return std::nullopt;
  return Redirect{moved, slot, *node};
}

Endpoint SlotMap::NodeOf(std::string_view key) const {
  const std::scoped_lock lock(mutex_);
  const Endpoint* owner = owners_.empty() ? nullptr : owners_[SlotOf(key)].get();
  return owner != nullptr ? *owner : seed_;
}

std::set<Endpoint> SlotMap::Primaries() const {
  const std::scoped_lock lock(mutex_);
  std::set<Endpoint> nodes;
  const Endpoint* previous = nullptr;
  for (const auto& owner : owners_) {
    if (owner != nullptr && owner.get() != previous) nodes.insert(*owner);
    previous = owner.get();
  }
  if (nodes.empty()) nodes.insert(seed_);
  return nodes;
}

bool SlotMap::is_known() const {
  const std::scoped_lock lock(mutex_);
  return known_;
}

bool SlotMap::is_cluster() const {
  const std::scoped_lock lock(mutex_);
  return !owners_.empty();
}

bool SlotMap::Learn(const Reply& reply, const Endpoint& sender) {
  // Either there is no cluster, or we may not ask; then redirects still teach us slot by slot.
  const bool refused = reply.IsError("ERR") || reply.IsError("NOPERM");
  Owners owners;
  if (!refused && !ParseRanges(reply, sender, owners)) return false;
  const std::scoped_lock lock(mutex_);
  known_ = true;
  if (refused) return owners_.empty();
  owners_.swap(owners);
  return true;
}

void SlotMap::Learn(const Redirect& moved) {
  const std::scoped_lock lock(mutex_);
  owners_.resize(kNumSlots);
  owners_[moved.slot] = std::make_shared<Endpoint>(moved.node);
}

void SlotMap::MarkStalled(const Endpoint& node) {
  const std::scoped_lock lock(mutex_);
  const Clock::time_point now = Clock::now();
  std::erase_if(stalled_until_, [&](const auto& entry) { return entry.second < now; });
  stalled_until_[node] = now + kStallBackoff;
}

bool SlotMap::IsStalled(const Endpoint& node) const {
  const std::scoped_lock lock(mutex_);
  const auto found = stalled_until_.find(node);
  return found != stalled_until_.end() && Clock::now() < found->second;
}

}  // namespace kvkeep::remote
