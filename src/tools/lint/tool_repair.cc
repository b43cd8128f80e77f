#include <fmt/format.h>

#include <algorithm>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "tools/lint/body.h"
#include "tools/lint/repair.h"

namespace kvkeep::lint {
namespace {

// The tools that most requests have go first, each spelt as it was when it was first seen.
class ToolRepair final : public Repair {
 public:
  void Learn(const LoggedRequest& request) override {
    for (const Json& tool : Member(request.body, "tools")) {
      Rank& rank =
          ranks_.try_emplace(NameKey(request, tool), Rank{.arrival = ranks_.size()}).first->second;
      ++rank.requests;
      spellings_.try_emplace(Chain(request.scope, HashOf(tool)), tool);
    }
  }

  void Apply(const LoggedRequest& request, const ShouldRepair& should_repair) const override {
    const Json& tools = Member(request.body, "tools");
    std::vector<std::tuple<int64_t, size_t, const Json*>> order;
    for (const Json& tool : tools) {
      const Rank& rank = ranks_.at(NameKey(request, tool));
      // A tool is unknown here if the repair of text has just changed its description.
      const auto spelling = spellings_.find(Chain(request.scope, HashOf(tool)));
      order.emplace_back(-rank.requests, rank.arrival,
                         spelling == spellings_.end() ? &tool : &spelling->second);
    }
    std::ranges::sort(order);
    Json sorted = Json::array();
    for (const auto& entry : order) sorted.push_back(*std::get<const Json*>(entry));
    size_t same = 0;
    while (same < sorted.size() && sorted[same] == tools[same]) ++same;
    if (same == sorted.size()) return;
    const std::string name = ToText(Member(FunctionOf(tools[same]), "name"));
    if (should_repair({.site = Chain(0, "tools"),
                       .kind = Kind::kToolOrder,
                       .field = fmt::format("tools[{}]", same),
                       .text = std::string_view(name).substr(1, name.size() - 2)})) {
      request.body["tools"] = std::move(sorted);
    }
  }

 private:
  struct Rank {
    int64_t requests = 0;
    size_t arrival = 0;
  };

  static uint64_t NameKey(const LoggedRequest& request, const Json& tool) {
    return Chain(request.scope, HashOf(Member(FunctionOf(tool), "name")));
  }

  std::unordered_map<uint64_t, Rank> ranks_;
  std::unordered_map<uint64_t, Json> spellings_;
};

}  // namespace

std::unique_ptr<Repair> MakeToolRepair() { return std::make_unique<ToolRepair>(); }

}  // namespace kvkeep::lint
