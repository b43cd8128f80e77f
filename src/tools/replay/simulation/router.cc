#include "tools/replay/simulation/router.h"

#include <algorithm>
#include <ranges>
#include <tuple>

namespace kvkeep::sim {
namespace {

// A shorter match, such as a system prompt, is not worth an uneven load.
constexpr double kMinMatchedShare = 0.1;
// A replica is passed over once it has this many more open requests than twice the idlest has.
constexpr int64_t kSurplusRequests = 4;

}  // namespace

Router::Router(Routing routing, int32_t replicas, const Trace& trace)
    : routing_(routing),
      block_tokens_(trace.block_tokens),
      loads_(replicas),
      sent_to_(trace.num_blocks) {}

int32_t Router::Route(const TraceRequest& request) {
  const int32_t replica = routing_ == Routing::kRandom
                              ? static_cast<int32_t>(random_() % loads_.size())
                              : ByPrefix(request);
  ++loads_[replica].open;
  loads_[replica].sent_tokens += request.input_tokens;
  for (const TraceBlock block : request.blocks) sent_to_[block] |= uint64_t{1} << replica;
  return replica;
}

int32_t Router::ByPrefix(const TraceRequest& request) const {
  const int64_t most_open = 2 * std::ranges::min(loads_, {}, &Load::open).open + kSurplusRequests;
  // The least wins: not overloaded, then the longest match, the fewest open, the least sent.
  const auto rank = [&](int32_t replica) {
    const auto unsent = std::ranges::find_if(
        request.blocks, [&](TraceBlock block) { return (sent_to_[block] >> replica & 1) == 0; });
    const int64_t matched =
        std::min<int64_t>((unsent - request.blocks.begin()) * block_tokens_, request.input_tokens);
    const bool counts = static_cast<double>(matched) >= kMinMatchedShare * request.input_tokens;
    const Load& load = loads_[replica];
    return std::tuple(load.open >= most_open, counts ? -matched : 0, load.open, load.sent_tokens);
  };
  return std::ranges::min(std::views::iota(0, static_cast<int32_t>(loads_.size())), {}, rank);
}

}  // namespace kvkeep::sim
