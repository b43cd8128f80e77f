#include "server/publisher/events_config.h"

#include <fmt/format.h>
#include <netdb.h>

#include <array>
#include <charconv>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "lib/base/loopback.h"
#include "lib/base/strings.h"
#include "lib/json/field.h"

namespace kvkeep {
namespace {

constexpr size_t kMaxEndpointBytes = 1024;
constexpr size_t kMaxTopicBytes = 1024;

// ZeroMQ binds only to numbers. Empty if the name has no address.
std::string NumericHost(const std::string& host) {
  if (host == "localhost") return "127.0.0.1";
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), nullptr, nullptr, &found) != 0) return {};
  std::array<char, NI_MAXHOST> text{};
  getnameinfo(found->ai_addr, found->ai_addrlen, text.data(), text.size(), nullptr, 0,
              NI_NUMERICHOST);
  freeaddrinfo(found);
  return text.data();
}

EventEndpoint ReadIpcEndpoint(const Field& field, const std::string& text, std::string_view path) {
  namespace fs = std::filesystem;
  std::error_code ignored;  // Binding reports it.
  const fs::file_status status = fs::symlink_status(path, ignored);
  // ZeroMQ would delete it.
  if (fs::exists(status) && !fs::is_socket(status)) field.Reject("names a file that is no socket");
  return {text};
}

// As in vLLM, `endpoint` binds if it has `*` or `::`, and otherwise connects to a subscriber. A
// connection to 0.0.0.0 is never what is meant, so that binds too.
EventEndpoint ReadEndpoint(const Field& field, const std::string& text,
                           const std::string& listen_host, bool always_binds) {
  constexpr std::string_view kTcp = "tcp://";
  if (text.starts_with(kIpcScheme)) {
    return ReadIpcEndpoint(field, text, std::string_view(text).substr(kIpcScheme.size()));
  }
  const size_t colon = text.rfind(':');
  uint16_t port = 0;
  const char* end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data() + colon + 1, end, port);
  if (!text.starts_with(kTcp) || colon <= kTcp.size() || parsed.ec != std::errc() ||
      parsed.ptr != end) {
    field.Reject("must be tcp://HOST:PORT or ipc://PATH");
    return {};
  }
  std::string host = ToLower(text.substr(kTcp.size(), colon - kTcp.size()));
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  if (!always_binds && host != "*" && host != "0.0.0.0" && host.find("::") == std::string::npos) {
    if (port == 0) field.Reject("connects to a subscriber, so it needs a port: tcp://*:0 listens");
    return {.address = text, .binds = false, .is_local = IsLoopbackHost(host)};
  }
  host = NumericHost(host == "*" ? listen_host : host);
  if (host.empty()) field.Reject("has a host with no address");
  const bool is_ipv6 = host.find(':') != std::string::npos;
  return {.address = fmt::format("{}{}:{}", kTcp, is_ipv6 ? "[" + host + "]" : host, port),
          .is_local = IsLoopbackHost(host) && host != "0.0.0.0" && host != "::"};
}

}  // namespace

Result<std::optional<KvEventsConfig>> ParseKvEventsConfig(std::string_view text,
                                                          const std::string& listen_host) {
  const Result<Json> document = ParseJson(text, "The value");
  if (!document) return Fail(document.error());
  const Field root(*document, "The value");
  root.RejectOtherKeys({"enable_kv_cache_events", "publisher", "endpoint", "replay_endpoint",
                        "buffer_steps", "hwm", "max_queue_size", "topic"});
  const bool enabled = root["enable_kv_cache_events"].Bool().value_or(false);
  const std::string publisher = root["publisher"].String().value_or("zmq");
  if (publisher != "zmq" && publisher != "null") {
    root["publisher"].Reject(R"(must be "zmq" or "null")");
  }
  KvEventsConfig config;
  for (const auto& [name, endpoint] : {std::pair{"endpoint", &config.endpoint},
                                       std::pair{"replay_endpoint", &config.replay_endpoint}}) {
    if (const std::optional<std::string> given = root[name].String(kMaxEndpointBytes)) {
      *endpoint = ReadEndpoint(root[name], *given, listen_host,
                               /*always_binds=*/endpoint == &config.replay_endpoint);
    }
  }
  if (config.replay_endpoint.address == config.endpoint.address &&
      !config.endpoint.address.ends_with(":0")) {
    root["replay_endpoint"].Reject("must differ from 'endpoint'");
  }
  for (const auto& [name, count] :
       {std::pair{"buffer_steps", &config.buffer_steps}, std::pair{"hwm", &config.hwm},
        std::pair{"max_queue_size", &config.max_queue_size}}) {
    *count = static_cast<int32_t>(root[name].Integer(0, 1'000'000'000).value_or(*count));
  }
  config.topic = root["topic"].String(kMaxTopicBytes).value_or("");
  return root.status().map(
      [&] { return enabled && publisher == "zmq" ? std::optional(config) : std::nullopt; });
}

}  // namespace kvkeep
