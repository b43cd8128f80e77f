// HTTP/1.x as bytes, with no I/O: the only code that includes Beast.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "server/http/http.h"

namespace kvkeep {

struct HttpRefusal {
  int status = 400;
  std::string message;
};

// What a request decides about the form of its response.
struct HttpFraming {
  bool http11 = true;
  bool keep_alive = false;
  bool head_only = false;
};

// Parses one request. Use it from one thread at a time.
class RequestParser {
 public:
  explicit RequestParser(int64_t max_header_bytes);
  ~RequestParser();

  // Removes from `input` what it can use, which never reaches into the next request. It stops at
  // the end of the head, and may then be called again only after AllowBody.
  std::optional<HttpRefusal> Consume(std::string& input);

  bool has_head() const;
  bool done() const;

  // Once it has the head.
  HttpFraming framing() const;
  HttpRequest Head() const;
  std::optional<HttpRefusal> AllowBody(int64_t max_bytes);
  bool awaits_continue() const;  // The client sends the body only after "100 Continue".
  int64_t body_bytes() const;

  std::string ReleaseBody();  // Once done.

 private:
  struct State;

  std::unique_ptr<State> state_;
};

std::string FormatResponse(const HttpResponse& response, const HttpFraming& framing);

// A stream is chunked in HTTP/1.1. In HTTP/1.0 it ends when the connection closes.
std::string FormatStreamHead(int status, const HttpHeaders& headers, const HttpFraming& framing);
std::string FormatStreamPart(std::string_view bytes, const HttpFraming& framing);
std::string FormatStreamEnd(const HttpFraming& framing);

}  // namespace kvkeep
