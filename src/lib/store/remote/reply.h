// Turns a server's bytes into replies with hiredis's reader, in bounded memory whatever the bytes
// announce. A parser is used by one thread at a time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/result.h"

struct redisReader;  // NOLINT(readability-identifier-naming)

namespace kvkeep::remote {

inline constexpr size_t kMaxReplyBytes = size_t{65} << 20;

// A view into the parser, valid only while its handler runs.
struct Reply {
  enum class Kind { kNil, kInteger, kString, kError, kArray, kTooLarge };

  Kind kind = Kind::kNil;
  int64_t integer = 0;
  std::string_view text;
  std::vector<Reply> elements;

  bool IsError(std::string_view prefix = "") const {
    return kind == Kind::kError && text.starts_with(prefix);
  }
};

class ReplyParser {
 public:
  using Handler = std::function<void(const Reply&)>;

  ReplyParser();
  ~ReplyParser();
  ReplyParser(const ReplyParser&) = delete;
  ReplyParser& operator=(const ReplyParser&) = delete;

  // Hands over each reply that `bytes` complete. One that passes kMaxReplyBytes is handed over as
  // kTooLarge, and is a failure. After a failure the parser is of no more use.
  Status Feed(std::string_view bytes, const Handler& handler);

  bool between_replies() const;

 private:
  struct Builder;  // The functions that hiredis calls.

  Status Drain();

  redisReader* reader_;
  const Handler* handler_ = nullptr;

  // The reply that is being parsed.
  Reply root_;
  std::deque<std::string> element_texts_;
  size_t num_elements_ = 0;
  size_t fed_bytes_ = 0;
};

}  // namespace kvkeep::remote
