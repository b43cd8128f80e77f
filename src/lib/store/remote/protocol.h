// The wire protocol, RESP2: commands to bytes, and bytes to replies.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/result.h"
#include "lib/store/remote/url.h"

struct redisReader;  // NOLINT(readability-identifier-naming)

namespace kvkeep::remote {

// It borrows its payload, which hiredis's encoder would copy. It may be sent twice, so running it
// twice must do no harm.
struct Command {
  std::string key;               // It goes to this key's node,
  std::optional<Endpoint> node;  // or else to this one.
  // On the wire these three follow each other.
  std::string head;
  std::string_view payload;
  std::string tail;
};

std::string Encode(std::initializer_list<std::string_view> words);

// `verb key words...`
Command KeyCommand(std::string_view verb, const std::string& key, const auto&... words) {
  return {.key = key, .head = Encode({verb, key, words...})};
}

// `verb key`, for the key of each of `names`.
std::vector<Command> KeyCommands(std::string_view verb, const auto& names, const auto& key_of) {
  std::vector<Command> commands;
  commands.reserve(names.size());
  for (const auto& name : names) commands.push_back(KeyCommand(verb, key_of(name)));
  return commands;
}

// A Lua script, in which `key` is KEYS[1] and `words` are ARGV.
Command ScriptCommand(std::string_view script, const std::string& key, const auto&... words) {
  return {.key = key, .head = Encode({"EVAL", script, "1", key, words...})};
}

// `SET key <header><payload> NX PX <expiry>`
Command SetIfAbsent(const std::string& key, std::string_view header,
                    std::span<const std::byte> payload, int64_t expiry_ms);

inline constexpr size_t kMaxReplyBytes = size_t{129} << 20;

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

// Turns a server's bytes into replies with hiredis's reader, in bounded memory whatever the bytes
// announce. A parser is used by one thread at a time.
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

  // How many more bytes the string that is being read has. 0 if none is, or its size is yet to
  // come.
  size_t awaited_bytes() const;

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
