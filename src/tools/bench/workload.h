// The prompts of one step and their arrival times, as functions of the seed. Text is made of common
// words, so that it needs no tokenizer. Not thread-safe.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "tools/bench/settings.h"

namespace kvkeep::bench {

struct Message {
  std::string role;
  std::string content;

  bool operator==(const Message&) const = default;
};

struct Prompt {
  int32_t prefix_id = 0;  // Prompts share a long prefix exactly when they share this.
  std::vector<Message> messages;
};

class Workload {
 public:
  // Unlike loads get unlike text, so that no step of a sweep finds another's in the cache.
  Workload(const WorkloadSettings& settings, const Load& load);

  // False while every chat user is waiting for a reply.
  bool is_ready() const;

  Prompt Next();

  // Ends a request from Next. `reply` is absent if it failed.
  void Finish(Prompt prompt, std::optional<std::string> reply);

  // When each request is due, for a load with a rate.
  std::vector<double> ArrivalTimesMs() const;

 private:
  enum class Stream : uint32_t { kPrefix, kQuestion, kOrder, kArrivals };

  struct Conversation {
    int32_t turns = 0;
    std::vector<Message> history;
  };

  std::vector<uint32_t> Seed(Stream stream, int32_t index, int32_t turn = 0) const;
  std::string Prefix(int32_t id) const;
  std::string Question(int32_t index, int32_t turn = 0) const;
  int32_t NextDocument();
  Prompt NextTurn();

  WorkloadSettings settings_;
  Load load_;
  int32_t num_issued_ = 0;
  std::vector<int32_t> document_order_;  // Of this round, which visits each once.
  std::unordered_map<int32_t, Conversation> conversations_;
  std::deque<int32_t> idle_users_;  // The longest idle first.
  int32_t num_users_ = 0;           // Ever.
};

}  // namespace kvkeep::bench
