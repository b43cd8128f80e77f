#include "tools/gate/upstream.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <utility>

#include "lib/base/strings.h"
#include "tools/client/api_root.h"

namespace kvkeep {
namespace {

constexpr std::string_view kVersion = "/v1";
constexpr std::chrono::seconds kConnectTimeout{10};
constexpr std::array<std::string_view, 4> kRequestHeaders = {"cache-control", "traceparent",
                                                             "tracestate", "x-request-id"};
constexpr std::array<std::string_view, 4> kReplyHeaders = {"cache-control", "content-type",
                                                           "retry-after", "www-authenticate"};

// The scheme, host and port.
std::string OriginOf(std::string_view url) {
  return ToLower(url.substr(0, url.find('/', url.find("://") + 3)));
}

bool IsHttpUrl(std::string_view url) {
  const std::string lower = ToLower(url);
  return lower.starts_with("http://") || lower.starts_with("https://");
}

}  // namespace

Result<Upstream> Upstream::Create(UpstreamOptions options, bool gate_has_keys) {
  const auto refuse = [](std::string message) {
    return Fail(ErrorCode::kInvalidArgument, std::move(message));
  };
  Result<std::string> root = ApiRoot(options.url, "--upstream-api-key");
  if (!root) return refuse("--upstream: " + root.error().message);
  options.url = std::move(*root);
  if (!options.api_key.empty() && Trim(options.api_key).empty()) {
    return refuse("--upstream-api-key must not be empty");
  }
  options.api_key = std::string(Trim(options.api_key));
  if (!std::ranges::all_of(options.api_key, [](char c) { return c > ' ' && c <= '~'; })) {
    return refuse("--upstream-api-key must be ASCII characters with no spaces");
  }
  options.metrics_url = std::string(Trim(options.metrics_url));
  if (!options.metrics_url.empty() && !IsHttpUrl(options.metrics_url)) {
    return refuse("--metrics-url must begin with http:// or https://");
  }
  return Upstream(std::move(options), gate_has_keys);
}

Upstream::Upstream(UpstreamOptions options, bool gate_has_keys)
    : options_(std::move(options)),
      server_root_(options_.url),
      passes_caller_key_(!gate_has_keys && options_.api_key.empty()) {
  if (server_root_.ends_with(kVersion)) server_root_.resize(server_root_.size() - kVersion.size());
}

HttpCall Upstream::Forward(const HttpRequest& request, std::string_view target,
                           std::string body) const {
  const bool has_version = target.starts_with(kVersion);
  HttpCall call = CallTo(fmt::format("{}{}", has_version ? options_.url : server_root_,
                                     target.substr(has_version ? kVersion.size() : 0)));
  call.body = std::move(body);
  if (!call.body.empty()) call.headers.emplace_back("Content-Type: application/json");
  for (const auto& [name, value] : request.headers) {
    if (std::ranges::count(kRequestHeaders, name) > 0 ||
        (passes_caller_key_ && (name == "authorization" || name == "x-api-key"))) {
      call.headers.push_back(fmt::format("{}: {}", name, value));
    }
  }
  return call;
}

// Some versions of vLLM redirect to the URL with a final slash. Asking for that directly spares
// following redirects, which could lead anywhere. NIM has its page under /v1.
std::vector<HttpCall> Upstream::MetricsPages() const {
  const std::string& given = options_.metrics_url;
  if (!given.empty()) return {CallTo(given), CallTo(given + "/")};
  return {CallTo(server_root_ + "/metrics"), CallTo(server_root_ + "/metrics/"),
          CallTo(options_.url + "/metrics")};
}

HttpCall Upstream::CallTo(std::string url) const {
  HttpCall call{.url = std::move(url), .tls = options_.tls, .connect_timeout = kConnectTimeout};
  if (!options_.api_key.empty() && OriginOf(call.url) == OriginOf(options_.url)) {
    call.headers.push_back("Authorization: Bearer " + options_.api_key);
  }
  return call;
}

HttpHeaders RelayedHeaders(const HttpHead& head) {
  HttpHeaders relayed;
  for (const auto& [name, value] : head.headers) {
    const std::string lower = ToLower(name);
    // The X-Accel headers are commands to nginx, and the HTTP layer sends its own.
    const bool is_extension = lower.starts_with("x-") && !lower.starts_with("x-accel-");
    if ((is_extension || std::ranges::count(kReplyHeaders, lower) > 0) &&
        (name + value).find_first_of("\r\n") == std::string::npos) {
      relayed.emplace_back(name, value);
    }
  }
  return relayed;
}

bool IsEventStream(const HttpHead& head) {
  return std::ranges::any_of(head.headers, [](const auto& header) {
    return ToLower(header.first) == "content-type" &&
           ToLower(header.second).starts_with("text/event-stream");
  });
}

}  // namespace kvkeep
