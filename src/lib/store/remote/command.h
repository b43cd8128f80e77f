// One command, encoded for the wire. It borrows its payload, which hiredis's encoder would copy.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "lib/store/remote/url.h"

namespace kvkeep::remote {

// It may be sent twice, so running it twice must do no harm.
struct Command {
  std::string key;               // It goes to this key's node,
  std::optional<Endpoint> node;  // or else to this one.
  // On the wire these three follow each other.
  std::string head;
  std::string_view payload;
  std::string tail;
};

std::string Encode(std::initializer_list<std::string_view> words);

// `verb key`
Command KeyCommand(std::string_view verb, const std::string& key);

// `SET key <header><payload> NX PX <expiry>`
Command SetIfAbsent(const std::string& key, std::string_view header,
                    std::span<const std::byte> payload, int64_t expiry_ms);

}  // namespace kvkeep::remote
