#include "server/http/http_codec.h"

#include <fmt/format.h>

#include <boost/beast/core/string.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/status.hpp>
#include <boost/beast/http/string_body.hpp>
#include <utility>

#include "lib/base/strings.h"

namespace kvkeep {
namespace {

namespace http = boost::beast::http;

std::string StartHead(int status, const HttpHeaders& headers, const HttpFraming& framing) {
  const std::string_view reason = http::obsolete_reason(http::int_to_status(status));
  std::string bytes = fmt::format("HTTP/1.1 {} {}\r\nConnection: {}\r\n", status, reason,
                                  framing.keep_alive ? "keep-alive" : "close");
  for (const auto& [name, value] : headers) bytes += fmt::format("{}: {}\r\n", name, value);
  return bytes;
}

HttpRefusal BodyOverLimit(int64_t max_bytes) {
  return {413, fmt::format("The request's body is over the limit of {} bytes.", max_bytes)};
}

}  // namespace

struct RequestParser::State {
  http::request_parser<http::string_body> parser;
  int64_t max_header_bytes = 0;
  int64_t max_body_bytes = 0;
};

RequestParser::RequestParser(int64_t max_header_bytes) : state_(std::make_unique<State>()) {
  state_->max_header_bytes = max_header_bytes;
  state_->parser.header_limit(max_header_bytes);
  state_->parser.body_limit(UINT64_MAX);
}

RequestParser::~RequestParser() = default;

std::optional<HttpRefusal> RequestParser::Consume(std::string& input) {
  if (input.empty() || done()) return std::nullopt;
  boost::beast::error_code error;
  input.erase(0, state_->parser.put(boost::asio::buffer(input), error));
  if (error == http::error::body_limit) return BodyOverLimit(state_->max_body_bytes);
  // What is left over while the parser waits is an unfinished header, chunk header or trailer.
  if (error == http::error::header_limit ||
      (error == http::error::need_more && std::ssize(input) > state_->max_header_bytes)) {
    return HttpRefusal{431, fmt::format("The request's headers are over the limit of {} bytes.",
                                        state_->max_header_bytes)};
  }
  if (error && error != http::error::need_more) {
    return HttpRefusal{400, fmt::format("The request is not valid HTTP: {}.", error.message())};
  }
  return std::nullopt;
}

bool RequestParser::has_head() const { return state_->parser.is_header_done(); }

bool RequestParser::done() const { return state_->parser.is_done(); }

// From here on the parser applies the limit only to chunks.
std::optional<HttpRefusal> RequestParser::AllowBody(int64_t max_bytes) {
  state_->max_body_bytes = max_bytes;
  state_->parser.body_limit(max_bytes);
  state_->parser.eager(true);
  if (std::cmp_greater(state_->parser.content_length().value_or(0), max_bytes)) {
    return BodyOverLimit(max_bytes);
  }
  return std::nullopt;
}

bool RequestParser::awaits_continue() const {
  const auto& parser = state_->parser;
  return parser.is_header_done() && !parser.is_done() && parser.get().version() == 11 &&
         boost::beast::iequals(parser.get()[http::field::expect], "100-continue");
}

int64_t RequestParser::body_bytes() const { return std::ssize(state_->parser.get().body()); }

HttpFraming RequestParser::framing() const {
  const auto& message = state_->parser.get();
  return {.http11 = message.version() == 11,
          .keep_alive = message.keep_alive(),
          .head_only = message.method() == http::verb::head};
}

HttpRequest RequestParser::Head() const {
  const auto& message = state_->parser.get();
  const std::string_view target = message.target();
  const size_t mark = target.find('?');
  HttpHeaders headers;
  for (const auto& field : message) {
    headers.emplace_back(ToLower(field.name_string()), field.value());
  }
  return {.method = message.method_string(),
          .path = std::string(target.substr(0, mark)),
          .query = std::string(mark == std::string_view::npos ? "" : target.substr(mark + 1)),
          .headers = std::move(headers)};
}

std::string RequestParser::ReleaseBody() { return std::move(state_->parser.get().body()); }

std::string FormatResponse(const HttpResponse& response, const HttpFraming& framing) {
  std::string bytes = StartHead(response.status, response.headers, framing);
  if (response.status == 204) return bytes + "\r\n";
  bytes += fmt::format("Content-Type: {}\r\nContent-Length: {}\r\n\r\n", response.content_type,
                       response.body.size());
  if (!framing.head_only) bytes += response.body;
  return bytes;
}

std::string FormatStreamHead(int status, const HttpHeaders& headers, const HttpFraming& framing) {
  // The header stops nginx from collecting events before it passes them on.
  return StartHead(status, headers, framing) + "X-Accel-Buffering: no\r\n" +
         (framing.http11 && !framing.head_only ? "Transfer-Encoding: chunked\r\n\r\n" : "\r\n");
}

std::string FormatStreamPart(std::string_view bytes, const HttpFraming& framing) {
  if (framing.head_only) return {};
  return framing.http11 ? fmt::format("{:x}\r\n{}\r\n", bytes.size(), bytes) : std::string(bytes);
}

std::string FormatStreamEnd(const HttpFraming& framing) { return FormatStreamPart("", framing); }

}  // namespace kvkeep
