// The tokenised words of recent prompts, kept apart by tenant and salt as blocks are, so that the
// time that a prompt takes says nothing of anyone else's. Thread-safe.
#pragma once

#include <chrono>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "lib/base/instant.h"
#include "server/text/word_tokenizer.h"

namespace kvkeep {

class WordMemos {
 public:
  struct Scope {
    std::string tenant;
    std::string salt;
    uint64_t erasure_epoch = 0;

    bool operator==(const Scope&) const = default;
  };

  // A memo is used for `ttl` after it was made. 0 is for ever.
  explicit WordMemos(std::chrono::milliseconds ttl) : ttl_(ttl) {}

  // Also drops those that have expired, and the least recently used beyond the bound on memory.
  std::shared_ptr<WordMemo> Get(const Scope& scope, Instant now);

  // Drops those that have expired, and those of another epoch than their tenant has now.
  void Sweep(Instant now, const std::function<uint64_t(std::string_view)>& epoch_of);

  void Erase(const std::string& tenant);
  void Clear();

 private:
  struct Entry {
    Scope scope;
    Instant made_at;
    std::shared_ptr<WordMemo> memo;
  };

  const std::chrono::milliseconds ttl_;
  std::mutex mutex_;
  std::list<Entry> entries_;  // The most recently used first.
};

}  // namespace kvkeep
