#include "tools/bench/workload.h"

#include <array>
#include <bit>
#include <cmath>
#include <numeric>
#include <random>
#include <utility>

#include "lib/base/check.h"

namespace kvkeep::bench {
namespace {

// The standard fixes this engine's output but not that of its distributions or of std::shuffle,
// so they are not used: a seed must mean the same load in every build.
using Random = std::mt19937_64;

Random MakeRandom(const std::vector<uint32_t>& seed) {
  std::seed_seq sequence(seed.begin(), seed.end());
  return Random(sequence);
}

// clang-format off
constexpr auto kWords = std::to_array<std::string_view>({
    "air", "animal", "answer", "area", "bank", "bird", "black", "blue", "board", "boat", "body",
    "book", "box", "bring", "build", "call", "car", "care", "carry", "change", "child", "city",
    "class", "clear", "close", "cold", "color", "country", "cover", "cross", "dark", "day", "deep",
    "door", "draw", "early", "earth", "east", "face", "fall", "family", "farm", "fast", "field",
    "find", "fire", "fish", "floor", "follow", "food", "form", "friend", "game", "garden", "give",
    "gold", "green", "ground", "group", "grow", "hand", "hard", "head", "heat", "help", "high",
    "hold", "home", "horse", "hour", "house", "idea", "island", "keep", "land", "large", "learn",
    "letter", "light", "line", "long", "map", "market", "money", "moon", "morning", "move", "music",
    "name", "near", "night", "north", "number", "old", "open", "order", "page", "paper", "place",
    "plan", "plant", "point", "power", "rain", "read", "river", "road", "rock", "room", "school",
    "sea", "ship", "small", "song", "sound", "star", "stone", "story", "street", "table", "town",
    "tree", "voice", "walk", "water", "white", "wind", "world"});
// clang-format on

std::string Text(const std::vector<uint32_t>& seed, int32_t num_words) {
  Random random = MakeRandom(seed);
  std::string text;
  for (int32_t i = 0; i < num_words; ++i) {
    if (i > 0) text += ' ';
    text += kWords[random() % kWords.size()];
  }
  return text;
}

}  // namespace

Workload::Workload(const WorkloadSettings& settings, const Load& load)
    : settings_(settings), load_(load) {
  if (settings.kind != WorkloadKind::kChat) return;
  while (num_users_ < load.working_set) idle_users_.push_back(num_users_++);
}

bool Workload::is_ready() const {
  return settings_.kind != WorkloadKind::kChat || !idle_users_.empty();
}

Prompt Workload::Next() {
  KVKEEP_CHECK(is_ready());
  if (settings_.kind == WorkloadKind::kChat) return NextTurn();
  const int32_t index = num_issued_;
  const int32_t id = settings_.kind == WorkloadKind::kUnique ? index : NextDocument();
  ++num_issued_;
  if (settings_.kind == WorkloadKind::kShared) {
    return {id, {{"system", Prefix(id)}, {"user", Question(index)}}};
  }
  return {id, {{"user", Prefix(id) + "\n\n" + Question(index)}}};
}

void Workload::Finish(Prompt prompt, std::optional<std::string> reply) {
  if (settings_.kind != WorkloadKind::kChat) return;
  Conversation& conversation = conversations_.at(prompt.prefix_id);
  if (++conversation.turns == settings_.turns) {
    conversations_.erase(prompt.prefix_id);
    idle_users_.push_back(num_users_++);
    return;
  }
  if (reply) {
    prompt.messages.push_back({"assistant", std::move(*reply)});
  } else {
    prompt.messages.pop_back();  // Roles must alternate.
  }
  conversation.history = std::move(prompt.messages);
  idle_users_.push_back(prompt.prefix_id);
}

std::vector<double> Workload::ArrivalTimesMs() const {
  Random random = MakeRandom(Seed(Stream::kArrivals, 0));
  std::vector<double> times_ms(load_.requests);
  for (size_t i = 1; i < times_ms.size(); ++i) {
    // Exponential gaps, from 53 random bits each.
    const double uniform = std::ldexp(static_cast<double>(random() >> 11), -53);
    times_ms[i] = times_ms[i - 1] - std::log1p(-uniform) * 1000 / load_.rate;
  }
  return times_ms;
}

std::vector<uint32_t> Workload::Seed(Stream stream, int32_t index, int32_t turn) const {
  const auto word = [](auto value) { return static_cast<uint32_t>(value); };
  const auto rate = std::bit_cast<uint64_t>(load_.rate);
  return {word(settings_.seed),
          word(settings_.kind),
          word(load_.working_set),
          word(load_.concurrency),
          word(rate),
          word(rate >> 32),
          word(stream),
          word(index),
          word(turn)};
}

std::string Workload::Prefix(int32_t id) const {
  return Text(Seed(Stream::kPrefix, id), settings_.prefix_tokens);
}

std::string Workload::Question(int32_t index, int32_t turn) const {
  return Text(Seed(Stream::kQuestion, index, turn), settings_.question_tokens);
}

// Each round is a new shuffle: a fixed cycle would be LRU's worst case, and hide a partial hit
// rate.
int32_t Workload::NextDocument() {
  const int32_t position = num_issued_ % load_.working_set;
  if (position == 0) {
    Random random = MakeRandom(Seed(Stream::kOrder, num_issued_));
    document_order_.resize(load_.working_set);
    std::iota(document_order_.begin(), document_order_.end(), 0);
    for (size_t i = 1; i < document_order_.size(); ++i) {
      std::swap(document_order_[i], document_order_[random() % (i + 1)]);
    }
  }
  return document_order_[position];
}

Prompt Workload::NextTurn() {
  const int32_t user = idle_users_.front();
  idle_users_.pop_front();
  Conversation& conversation = conversations_[user];
  Prompt prompt = {user, std::exchange(conversation.history, {})};
  if (prompt.messages.empty()) prompt.messages.push_back({"system", Prefix(user)});
  prompt.messages.push_back({"user", Question(user, conversation.turns)});
  return prompt;
}

}  // namespace kvkeep::bench
