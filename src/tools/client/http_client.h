// Many streaming HTTP or HTTPS requests at once, on the caller's thread. Knows nothing of what they
// carry. Only Wake is thread-safe. Destroying the client drops unfinished requests without a
// callback.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lib/tls/tls_context.h"

namespace kvkeep {

struct HttpCall {
  // Redirects are not followed. The proxy variables apply, except to a host on loopback.
  std::string url;
  std::vector<std::string> headers;       // `Name: value`, with no line breaks.
  std::string body;                       // A POST, or a GET if this is empty.
  std::chrono::milliseconds timeout{0};   // For the whole exchange; 0 for none.
  std::shared_ptr<const TlsContext> tls;  // Null to trust the default CAs, and show no certificate.
  std::chrono::milliseconds connect_timeout{0};  // 0 for libcurl's default.
};

// Null if no file is named.
Result<std::shared_ptr<TlsContext>> LoadClientTls(const TlsFiles& files);

enum class HttpCallId : uint64_t {};

enum class HttpEnd {
  kComplete,  // Whatever the status was.
  kNoConnection,
  kTimeout,
  kBroken,
  kAbandoned,  // By `on_data`.
};

struct HttpOutcome {
  HttpEnd end = HttpEnd::kComplete;
  int status = 0;  // 0 if none arrived.
  std::string message;

  bool is_ok() const { return end == HttpEnd::kComplete && status == 200; }
};

struct HttpHead {
  int status = 0;
  std::vector<std::pair<std::string, std::string>> headers;
};

struct HttpHandlers {
  // Optional. Runs once, before any of the body. Must not use the client.
  std::function<void(const HttpHead&)> on_head;
  // Gets the body as it arrives, and returns whether it wants more. Must not use the client.
  std::function<bool(int status, std::string_view bytes)> on_data;
  std::function<void(const HttpOutcome&)> on_end;
};

class HttpClient {
 public:
  HttpClient();
  ~HttpClient();

  HttpCallId Start(HttpCall call, HttpHandlers handlers);

  // For a reply that is used whole. One of more than `max_bytes` is abandoned.
  HttpCallId Fetch(HttpCall call, size_t max_bytes,
                   std::function<void(const HttpOutcome&, std::string_view body)> on_end);

  // These do nothing to a call that has ended.
  void Cancel(HttpCallId id);                  // Closes its connection, with no callback.
  void SetPaused(HttpCallId id, bool paused);  // A paused call is not read, so its sender waits.

  // Waits up to `patience` for something to happen, and runs the handlers that it concerns.
  void Poll(std::chrono::milliseconds patience);

  // Ends the wait of the current Poll, or else of the next.
  void Wake();

  size_t num_active() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace kvkeep
