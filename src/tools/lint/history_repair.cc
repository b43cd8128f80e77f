#include <fmt/format.h>

#include <algorithm>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "tools/lint/body.h"
#include "tools/lint/repair.h"

namespace kvkeep::lint {
namespace {

// A history that has been put back may be far longer than any that was sent.
constexpr size_t kMaxRestoredMessages = 1024;
// Shorter exchanges, such as "Done." and "Thanks", are common to unrelated conversations.
constexpr size_t kTellingExchangeBytes = 64;

// Clients move `cache_control` to the newest message, and make a part of its text to hold the mark.
Json WithoutCacheMarks(Json message) {
  message.erase("cache_control");
  if (!Member(message, "content").is_array()) return message;
  Json& content = message["content"];
  for (Json& part : content) part.erase("cache_control");
  if (content.size() == 1 && Member(content[0], "type") == "text") {
    content = Json(Member(content[0], "text"));
  }
  return message;
}

// A request continues an earlier one if it has that one's last two messages and then a reply. Its
// history was rewritten if what it has up to there is not what the earlier one had.
class HistoryRepair final : public Repair {
 public:
  void Learn(const LoggedRequest& request) override {
    const Turns turns = TurnsOf(request);
    std::vector<uint64_t> prefixes{request.scope};
    std::vector<const Json*> sent;
    for (const Json& message : turns) {
      const uint64_t hash = Chain(request.scope, HashOf(WithoutCacheMarks(message)));
      prefixes.push_back(Chain(prefixes.back(), hash));
      sent.push_back(&messages_.try_emplace(hash, message).first->second);
    }
    std::vector<const Json*> whole = sent;
    for (size_t end = turns.size(); end-- > 1;) {
      const std::optional<size_t> earlier = FindContinued(request, turns, end, prefixes[end]);
      if (!earlier) continue;
      const std::vector<const Json*>& before = histories_[*earlier];
      if (before.size() <= kMaxRestoredMessages) {
        whole = before;
        whole.insert(whole.end(), sent.begin() + end, sent.end());
      }
      break;
    }
    const size_t same = std::ranges::mismatch(sent, whole).in1 - sent.begin();
    if (whole != sent) first_changes_[request.index] = std::min(same, sent.size() - 1);
    histories_.push_back(std::move(whole));
    by_turns_[prefixes.back()] = request.index;
    if (const auto key = ExchangeKey(request, turns)) by_last_exchange_[*key] = request.index;
  }

  void Apply(const LoggedRequest& request, const ShouldRepair& should_repair) const override {
    const auto change = first_changes_.find(request.index);
    if (change == first_changes_.end()) return;
    const char* key = TurnsKey(request.body);
    Json& messages = request.body[key];
    const size_t first_turn = messages.size() - TurnsOf(request).size();
    const size_t changed = first_turn + change->second;
    const Json& content = Member(messages[changed], "content");
    if (!should_repair({.site = Chain(0, "history"),
                        .kind = Kind::kRewrittenHistory,
                        .field = fmt::format("{}[{}]", key, changed),
                        .text = content.is_string()
                                    ? std::string_view(content.get_ref<const std::string&>())
                                    : std::string_view()})) {
      return;
    }
    messages.erase(messages.begin() + first_turn, messages.end());
    for (const Json* message : histories_[request.index]) messages.push_back(*message);
  }

 private:
  using Turns = std::span<const Json>;

  // The messages after the leading instructions.
  static Turns TurnsOf(const LoggedRequest& request) {
    const Json& messages = Member(request.body, TurnsKey(request.body));
    if (!messages.is_array()) return {};
    const auto& all = messages.get_ref<const Json::array_t&>();
    return {std::ranges::find_if_not(all, IsInstruction), all.end()};
  }

  // Reasoning is left out, since clients drop it from older turns.
  static std::optional<uint64_t> ExchangeKey(const LoggedRequest& request, Turns turns) {
    if (turns.size() < 2) return std::nullopt;
    std::string text;
    for (const Json& message : turns.last(2)) {
      const Json plain = WithoutCacheMarks(message);
      for (const char* key : {"content", "tool_calls"}) text += ToText(Member(plain, key));
      for (const char* key : {"arguments", "input", "output"}) {
        if (plain.contains(key)) text += ToText(plain[key]);
      }
    }
    if (text.size() < kTellingExchangeBytes) return std::nullopt;
    return Chain(request.scope, text);
  }

  // The request, if there is one, to which turns[end] is the reply.
  std::optional<size_t> FindContinued(const LoggedRequest& request, Turns turns, size_t end,
                                      uint64_t prefix) const {
    if (!IsReply(turns[end])) return std::nullopt;
    if (const auto same = by_turns_.find(prefix); same != by_turns_.end()) return same->second;
    const std::optional<uint64_t> key = ExchangeKey(request, turns.first(end));
    const auto similar = key ? by_last_exchange_.find(*key) : by_last_exchange_.end();
    return similar == by_last_exchange_.end() ? std::nullopt : std::optional(similar->second);
  }

  std::unordered_map<uint64_t, Json> messages_;
  std::vector<std::vector<const Json*>> histories_;  // [request]: its turns, had none been changed.
  std::unordered_map<size_t, size_t> first_changes_;  // By request: the turn.
  std::unordered_map<uint64_t, size_t> by_turns_;
  std::unordered_map<uint64_t, size_t> by_last_exchange_;
};

}  // namespace

std::unique_ptr<Repair> MakeHistoryRepair() { return std::make_unique<HistoryRepair>(); }

}  // namespace kvkeep::lint
