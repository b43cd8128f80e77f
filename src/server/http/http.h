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

#include "lib/base/instant.h"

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
  void EndEvents() const;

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
    kIoPaced,  // Likewise, but it costs enough that callers with no key must take turns.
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
};

}  // namespace kvkeep
