// The server under test: how to address it, and how to quote it without giving away the API key.
// Immutable once opened.
#pragma once

#include <atomic>
#include <span>
#include <string>
#include <string_view>

#include "kvkeep/result.h"
#include "tools/bench/reply_reader.h"
#include "tools/bench/workload.h"
#include "tools/client/http_client.h"

namespace kvkeep::bench {

struct EndpointOptions {
  std::string url;
  std::string api_key;
  TlsFiles tls;
  std::string model;       // If empty, the first that the server lists.
  std::string extra_body;  // A JSON merge patch for every request, or empty.
  bool uses_completions = false;
  bool ignore_eos = true;
  double timeout_s = 600;
};

class Endpoint {
 public:
  // Finds the model, and sends one short request, which is not measured. That shows whether the
  // server accepts our requests at all; if it does so only without `ignore_eos`, that is turned
  // off.
  static Result<Endpoint> Open(EndpointOptions options, HttpClient& client,
                               const std::atomic<bool>& stop);

  HttpCall Request(std::span<const Message> messages, int32_t output_tokens) const;

  // The server's words, with the key masked, cut to a line's length.
  std::string Quote(std::string_view text) const;

  const EndpointOptions& options() const { return options_; }

 private:
  Endpoint(EndpointOptions options, std::shared_ptr<const TlsContext> tls)
      : options_(std::move(options)), tls_(std::move(tls)) {}

  HttpCall Call(std::string_view route, std::string body) const;
  Status FindModel(HttpClient& client, const std::atomic<bool>& stop);
  Status Probe(HttpClient& client, const std::atomic<bool>& stop);
  Error Explain(const HttpCall& call, const Failure& failure, std::string_view advice) const;

  EndpointOptions options_;
  std::shared_ptr<const TlsContext> tls_;
};

}  // namespace kvkeep::bench
