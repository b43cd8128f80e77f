#include "tools/bench/endpoint.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "lib/base/strings.h"
#include "tools/client/api_root.h"
#include "tools/report/text.h"

namespace kvkeep::bench {
namespace {

using Json = nlohmann::json;

constexpr size_t kMaxFetchedBytes = size_t{16} << 20;
constexpr size_t kMaxExtraBodyBrackets = 1000;  // Merging recurses.

struct Fetched {
  HttpOutcome outcome;
  std::string body;
};

// One whole exchange, which `stop` can end.
Result<Fetched> Fetch(const HttpCall& call, HttpClient& client, const std::atomic<bool>& stop) {
  const auto fetched = std::make_shared<Fetched>();  // If we stop, the client outlives this call.
  client.Start(call, {.on_data =
                          [fetched](int /*status*/, std::string_view bytes) {
                            return fetched->body.append(bytes).size() <= kMaxFetchedBytes;
                          },
                      .on_end = [fetched](const HttpOutcome& end) { fetched->outcome = end; }});
  while (client.num_active() > 0) {
    if (stop) return Fail(ErrorCode::kUnavailable, "interrupted before the load began");
    client.Poll(std::chrono::milliseconds(100));
  }
  return std::move(*fetched);
}

// Replaces bytes that are not UTF-8.
std::string Dump(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

// A chat's next prompt begins with this one and its reply.
std::string Transcript(std::span<const Message> messages) {
  std::string text;
  for (const Message& message : messages) {
    if (!text.empty() && message.role != "assistant") text += "\n\n";
    text += message.content;
  }
  return text;
}

// Whether no request like this one can succeed, as opposed to the server being busy or faulty.
bool IsRefusal(const HttpOutcome& outcome) {
  return outcome.end == HttpEnd::kNoConnection || (outcome.status >= 300 && outcome.status < 500 &&
                                                   outcome.status != 408 && outcome.status != 429);
}

}  // namespace

Result<Endpoint> Endpoint::Open(EndpointOptions options, HttpClient& client,
                                const std::atomic<bool>& stop) {
  Result<std::string> root = ApiRoot(options.url, "--api-key");
  if (!root) return Fail(root.error());
  options.url = std::move(*root);
  options.api_key = std::string(Trim(options.api_key));
  if (report::Printable(options.api_key) != options.api_key) {
    return Fail(ErrorCode::kInvalidArgument, "the API key has a control character in it");
  }
  const std::string& extra = options.extra_body;
  if (std::ranges::count(extra, '{') + std::ranges::count(extra, '[') > kMaxExtraBodyBrackets ||
      (!extra.empty() && !Json::parse(extra, nullptr, /*allow_exceptions=*/false).is_object())) {
    return Fail(ErrorCode::kInvalidArgument,
                "--extra-body must be a JSON object, with at most 1,000 objects and arrays");
  }
  Result<std::shared_ptr<TlsContext>> tls = LoadClientTls(options.tls);
  if (!tls) return Fail(tls.error());
  Endpoint endpoint(std::move(options), std::move(*tls));
  return endpoint.FindModel(client, stop)
      .and_then([&] { return endpoint.Probe(client, stop); })
      .map([&] { return std::move(endpoint); });
}

HttpCall Endpoint::Request(std::span<const Message> messages, int32_t output_tokens) const {
  Json body = {{"model", options_.model},
               {"max_tokens", output_tokens},
               {"temperature", 0},
               {"stream", true},
               {"stream_options", {{"include_usage", true}}}};
  if (options_.ignore_eos) body["ignore_eos"] = true;
  if (options_.uses_completions) {
    body["prompt"] = Transcript(messages);
  } else {
    for (const Message& message : messages) {
      body["messages"].push_back({{"role", message.role}, {"content", message.content}});
    }
  }
  if (!options_.extra_body.empty()) body.merge_patch(Json::parse(options_.extra_body));
  return Call(options_.uses_completions ? "/completions" : "/chat/completions", Dump(body));
}

std::string Endpoint::Quote(std::string_view text) const {
  const std::string& key = options_.api_key;
  std::string masked;
  while (!key.empty() && text.find(key) != std::string_view::npos) {
    const size_t at = text.find(key);
    masked.append(text.substr(0, at)).append("***");
    text.remove_prefix(at + key.size());
  }
  // Through JSON and back, which leaves valid UTF-8.
  const std::string valid = Json::parse(Dump(Trim(masked.append(text))));
  return report::Printable(fmt::format("{:.300}", valid));
}

HttpCall Endpoint::Call(std::string_view route, std::string body) const {
  HttpCall call = {.url = options_.url + std::string(route),
                   .headers = {"Content-Type: application/json"},
                   .body = std::move(body),
                   .timeout = std::chrono::milliseconds(std::llround(options_.timeout_s * 1000)),
                   .tls = tls_};
  if (!options_.api_key.empty())
    call.headers.push_back("Authorization: Bearer " + options_.api_key);
  return call;
}

Status Endpoint::FindModel(HttpClient& client, const std::atomic<bool>& stop) {
  if (!options_.model.empty()) return {};
  constexpr std::string_view kAdvice = "; check the URL, or name the model with --model";
  const HttpCall call = Call("/models", "");
  const Result<Fetched> fetched = Fetch(call, client, stop);
  if (!fetched) return Fail(fetched.error());
  if (const auto failure = HttpFailure(fetched->outcome, fetched->body)) {
    return Fail(Explain(call, *failure, fetched->outcome.status == 404 ? kAdvice : ""));
  }
  const Json list = Json::parse(fetched->body, nullptr, /*allow_exceptions=*/false);
  const Json::json_pointer first("/data/0/id");
  if (!list.contains(first) || !list[first].is_string()) {
    return Fail(Explain(call, {"malformed_reply", "it lists no model"}, kAdvice));
  }
  options_.model = list[first];
  return {};
}

Status Endpoint::Probe(HttpClient& client, const std::atomic<bool>& stop) {
  const HttpCall call = Request(std::array{Message{"user", "Hello"}}, 1);
  const Result<Fetched> fetched = Fetch(call, client, stop);
  if (!fetched) return Fail(fetched.error());
  const HttpOutcome& outcome = fetched->outcome;
  if (!IsRefusal(outcome)) return {};
  // It is no field of OpenAI's, and strict servers refuse it.
  if (options_.ignore_eos && (outcome.status == 400 || outcome.status == 422)) {
    options_.ignore_eos = false;
    return Probe(client, stop);
  }
  return Fail(Explain(call, HttpFailure(outcome, fetched->body).value(), ""));
}

Error Endpoint::Explain(const HttpCall& call, const Failure& failure,
                        std::string_view advice) const {
  if (failure.cause == "http_401") advice = "; give a key with --api-key or OPENAI_API_KEY";
  return {ErrorCode::kUnavailable, fmt::format("{}: {}: {}{}", Quote(call.url), failure.cause,
                                               Quote(failure.message), advice)};
}

}  // namespace kvkeep::bench
