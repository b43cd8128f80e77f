#include "lib/store/remote/command.h"

#include <fmt/format.h>

#include <iterator>

namespace kvkeep::remote {
namespace {

std::string EncodeWords(std::string start, std::initializer_list<std::string_view> words) {
  for (const std::string_view word : words) {
    fmt::format_to(std::back_inserter(start), "${}\r\n{}\r\n", word.size(), word);
  }
  return start;
}

}  // namespace

std::string Encode(std::initializer_list<std::string_view> words) {
  return EncodeWords(fmt::format("*{}\r\n", words.size()), words);
}

Command KeyCommand(std::string_view verb, const std::string& key) {
  return {.key = key, .head = Encode({verb, key})};
}

Command SetIfAbsent(const std::string& key, std::string_view header,
                    std::span<const std::byte> payload, int64_t expiry_ms) {
  return {.key = key,
          .head = fmt::format("{}${}\r\n{}", EncodeWords("*6\r\n", {"SET", key}),
                              header.size() + payload.size(), header),
          .payload = {reinterpret_cast<const char*>(payload.data()), payload.size()},
          .tail = EncodeWords("\r\n", {"NX", "PX", std::to_string(expiry_ms)})};
}

}  // namespace kvkeep::remote
