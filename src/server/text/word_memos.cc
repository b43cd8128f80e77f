#include "server/text/word_memos.h"

#include <algorithm>
#include <cstdint>

namespace kvkeep {
namespace {

constexpr int64_t kBytesPerMemo = int64_t{4} << 20;
constexpr int64_t kBytesOfAllMemos = int64_t{32} << 20;
constexpr int64_t kLeastCountedBytes = int64_t{64} << 10;  // Bounds the length of the list.

}  // namespace

std::shared_ptr<WordMemo> WordMemos::Get(const Scope& scope, Instant now) {
  const std::scoped_lock lock(mutex_);
  int64_t bytes = 0;
  entries_.remove_if([&](const Entry& entry) {
    bytes += std::max(entry.memo->bytes(), kLeastCountedBytes);
    return bytes > kBytesOfAllMemos - kBytesPerMemo ||
           (ttl_.count() > 0 && now - entry.made_at > ttl_);
  });
  const auto found = std::ranges::find(entries_, scope, &Entry::scope);
  if (found != entries_.end()) {
    entries_.splice(entries_.begin(), entries_, found);
  } else {
    entries_.push_front({scope, now, std::make_shared<WordMemo>(kBytesPerMemo)});
  }
  return entries_.front().memo;
}

void WordMemos::Sweep(Instant now, const std::function<uint64_t(std::string_view)>& epoch_of) {
  const std::scoped_lock lock(mutex_);
  entries_.remove_if([&](const Entry& entry) {
    return (ttl_.count() > 0 && now - entry.made_at > ttl_) ||
           entry.scope.erasure_epoch != epoch_of(entry.scope.tenant);
  });
}

void WordMemos::Erase(const std::string& tenant) {
  const std::scoped_lock lock(mutex_);
  entries_.remove_if([&](const Entry& entry) { return entry.scope.tenant == tenant; });
}

void WordMemos::Clear() {
  const std::scoped_lock lock(mutex_);
  entries_.clear();
}

}  // namespace kvkeep
