// The plain types through which the rest of the server speaks HTTP. Nothing here needs Beast or
// Asio.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "kvkeep/result.h"
#include "lib/base/instant.h"
#include "lib/json/json.h"

namespace kvkeep {

using HttpHeaders = std::vector<std::pair<std::string, std::string>>;

struct HttpRequest {
  std::string method;
  std::string path;
  std::string query;    // What follows the `?`, still percent-encoded.
  HttpHeaders headers;  // Names are in lower case.
  std::string body;
  Instant received_at;  // When its first byte arrived.

  // The first of that name; empty if there is none.
  std::string_view Header(std::string_view name) const;
  std::string_view Parameter(std::string_view name) const;
};

struct HttpResponse {
  int status = 200;
  std::string content_type;
  std::string body;
  HttpHeaders headers;
};

HttpResponse JsonResponse(const Json& body);

// The error of every route, in the shape that OpenAI's clients and vLLM's expect. An API with a
// shape of its own rewords it. An empty `param` or `code` is sent as null.
HttpResponse ErrorResponse(int status, std::string_view message, std::string_view param = {},
                           std::string_view code = {});
HttpResponse ErrorResponse(const Error& error);

// Answers one request, with one response, server-sent events or a relayed body. A cheap handle,
// safe from any thread while the server exists. No call blocks, and calls do nothing once the
// answer is complete or the client has gone.
class Responder {
 public:
  class Exchange;

  explicit Responder(std::shared_ptr<Exchange> exchange) : exchange_(std::move(exchange)) {}

  void Send(HttpResponse response) const;
  // For a response that takes time to format, from a thread that has none to spare.
  void SendFromWorker(std::function<HttpResponse()> format) const;

  // Sends the headers. Events go through Relay; until EndEvents, silences are filled with comments.
  void BeginEvents(HttpHeaders headers = {}) const;
  void EndEvents() const { EndRelay(/*is_whole=*/true); }

  // For a body that is made elsewhere, and passed on in pieces that may be split anywhere. If it is
  // an event stream, silences between its events are filled with comments.
  void BeginRelay(int status, HttpHeaders headers, bool is_event_stream) const;
  void Relay(std::string bytes) const;
  void EndRelay(bool is_whole) const;  // The client can tell if it is not whole.

  // Runs `callback` on the I/O thread once the socket has taken all that was sent before. It
  // replaces an earlier one, and is dropped if the answer ends or the client goes first.
  void OnceFlushed(std::function<void()> callback) const;

  // Runs `callback` on the I/O thread if the client goes, or has gone, before the answer is whole.
  void OnAbandoned(std::function<void()> callback) const;

 private:
  std::shared_ptr<Exchange> exchange_;
};

struct Route {
  enum class Thread {
    kIo,       // The handler must return at once.
    kIoPaced,  // Likewise, but it costs enough that callers with no key are rate-limited.
    kWorker,
  };

  std::string method;  // A GET route answers HEAD too.
  std::string path;    // One that ends in `*` takes every path that begins with the rest.
  Thread thread = Thread::kWorker;
  std::function<void(const HttpRequest&, const Responder&)> handler;
  // Optional. Sees a request on the I/O thread before its body is read, and may refuse it.
  std::function<std::optional<HttpResponse>(const HttpRequest&)> check_head;
};

struct HttpService {
  std::vector<Route> routes;
  // Words the refusals that the HTTP layer makes by itself, such as 404 and 413.
  std::function<HttpResponse(int status, std::string_view message)> format_error;
  // Whose share of connections, memory and workers a request draws on, from its head. Nothing if it
  // lacks a key that the server asks for.
  std::function<std::optional<std::string>(const HttpRequest&)> tenant_of = [](const HttpRequest&) {
    return std::string();
  };
  bool has_several_tenants = false;
  bool yields_cpu = false;  // Slow handlers give way to the process's other threads.

  // The route of a request, or else the 404 or 405 that it gets.
  tl::expected<const Route*, HttpResponse> FindRoute(std::string_view method,
                                                     std::string_view path) const;
};

}  // namespace kvkeep
