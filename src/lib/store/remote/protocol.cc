#include "lib/store/remote/protocol.h"

#include <fmt/format.h>
#include <hiredis/hiredis.h>

#include <charconv>
#include <iterator>
#include <utility>

#include "lib/base/check.h"

namespace kvkeep::remote {
namespace {

std::string EncodeWords(std::string start, std::initializer_list<std::string_view> words) {
  for (const std::string_view word : words) {
    fmt::format_to(std::back_inserter(start), "${}\r\n{}\r\n", word.size(), word);
  }
  return start;
}

// hiredis moves its unread bytes after each reply, so it is never given many beyond one.
constexpr size_t kSliceBytes = 16 << 10;
constexpr size_t kKeptBufferBytes = 8 << 20;
// Enough for the slot map of a cluster in which no two adjacent slots have the same owner.
constexpr size_t kMaxElements = 1 << 19;
constexpr int kMaxDepth = 6;

}  // namespace

std::string Encode(std::initializer_list<std::string_view> words) {
  return EncodeWords(fmt::format("*{}\r\n", words.size()), words);
}

Command SetIfAbsent(const std::string& key, std::string_view header,
                    std::span<const std::byte> payload, int64_t expiry_ms) {
  return {.key = key,
          .head = fmt::format("{}${}\r\n{}", EncodeWords("*6\r\n", {"SET", key}),
                              header.size() + payload.size(), header),
          .payload = {reinterpret_cast<const char*>(payload.data()), payload.size()},
          .tail = EncodeWords("\r\n", {"NX", "PX", std::to_string(expiry_ms)})};
}

// Each returns the new object, or null to make the reader fail.
struct ReplyParser::Builder {
  static ReplyParser& Parser(const redisReadTask* task) {
    return *static_cast<ReplyParser*>(task->privdata);
  }

  static void* Add(const redisReadTask* task, Reply reply) {
    if (task->parent == nullptr) return &(Parser(task).root_ = std::move(reply));
    // This can move only siblings, which are complete, and to which hiredis no longer points.
    return &static_cast<Reply*>(task->parent->obj)->elements.emplace_back(std::move(reply));
  }

  static void* String(const redisReadTask* task, char* data, size_t size) noexcept {
    ReplyParser& parser = Parser(task);
    Reply reply{
        .kind = task->type == REDIS_REPLY_ERROR ? Reply::Kind::kError : Reply::Kind::kString,
        .text = {data, size}};
    if (task->parent == nullptr) {
      (*parser.handler_)(reply);  // Now, while it is in hiredis's buffer: that saves a copy.
    } else {
      reply.text = parser.element_texts_.emplace_back(reply.text);
    }
    return Add(task, std::move(reply));
  }

  template <typename Size>  // It is int before hiredis 1.0.
  static void* Array(const redisReadTask* task, Size elements) noexcept {
    const auto size = static_cast<size_t>(elements);
    ReplyParser& parser = Parser(task);
    if (task->type != REDIS_REPLY_ARRAY || parser.reader_->ridx >= kMaxDepth) return nullptr;
    if (size > kMaxElements - parser.num_elements_) return nullptr;
    parser.num_elements_ += size;
    return Add(task, {.kind = Reply::Kind::kArray});
  }

  static void* Integer(const redisReadTask* task, long long value) noexcept {
    return Add(task, {.kind = Reply::Kind::kInteger, .integer = value});
  }

  static void* Nil(const redisReadTask* task) noexcept { return Add(task, {}); }

  // Doubles and booleans belong to RESP3, which we never ask for.
  static inline redisReplyObjectFunctions functions{
      .createString = String,
      .createArray = Array,
      .createInteger = Integer,
#if HIREDIS_MAJOR >= 1
      .createDouble = [](const redisReadTask*, double, char*, size_t) -> void* { return nullptr; },
      .createNil = Nil,
      .createBool = [](const redisReadTask*, int) -> void* { return nullptr; },
#else
      .createNil = Nil,
#endif
  };
};

ReplyParser::ReplyParser() : reader_(redisReaderCreateWithFunctions(&Builder::functions)) {
  KVKEEP_CHECK(reader_ != nullptr);
  reader_->privdata = this;
  reader_->maxbuf = kKeptBufferBytes;
}

ReplyParser::~ReplyParser() { redisReaderFree(reader_); }

Status ReplyParser::Feed(std::string_view bytes, const Handler& handler) {
  handler_ = &handler;
  while (!bytes.empty()) {
    const std::string_view slice = bytes.substr(0, kSliceBytes);
    bytes.remove_prefix(slice.size());
    fed_bytes_ += slice.size();
    if (fed_bytes_ > kMaxReplyBytes) {
      handler({.kind = Reply::Kind::kTooLarge});
      return Fail(ErrorCode::kIo, "sent a reply that is too large");
    }
    redisReaderFeed(reader_, slice.data(), slice.size());  // A failure shows in Drain.
    if (Status status = Drain(); !status) return status;
  }
  return {};
}

Status ReplyParser::Drain() {
  while (reader_->err != 0 || reader_->pos < reader_->len) {
    void* complete = nullptr;
    if (redisReaderGetReply(reader_, &complete) != REDIS_OK) {
      return Fail(ErrorCode::kIo, "sent a malformed reply; is it a Valkey or Redis server?");
    }
    if (complete == nullptr) break;
    // Builder::String has handed those over already.
    if (root_.kind != Reply::Kind::kString && !root_.IsError()) (*handler_)(root_);
    root_ = {};
    element_texts_.clear();
    num_elements_ = 0;
    fed_bytes_ = reader_->len - reader_->pos;
  }
  return {};
}

bool ReplyParser::between_replies() const { return fed_bytes_ == 0; }

// hiredis consumes each line as soon as it is whole, but for a string's size, which waits for the
// string.
size_t ReplyParser::awaited_bytes() const {
  const std::string_view unread(reader_->buf + reader_->pos, reader_->len - reader_->pos);
  uint32_t size = 0;
  const auto [stop, error] = std::from_chars(unread.begin(), unread.end(), size);
  const std::string_view rest(stop, unread.end());
  if (error != std::errc() || !rest.starts_with("\r\n")) return 0;
  return size_t{size} + 4 - rest.size();  // A line break on either side.
}

}  // namespace kvkeep::remote
