#include "tools/client/http_client.h"

#include <curl/curl.h>

#include <array>
#include <cstdlib>
#include <unordered_map>

#include "lib/base/check.h"
#include "lib/base/loopback.h"
#include "lib/base/strings.h"

namespace kvkeep {
namespace {

// libcurl's default shrinks with the number of active requests, and so closes idle connections
// that the next burst would have used.
constexpr long kMaxKeptConnections = 4096;
// libcurl parses a text for each connection, and keeps only what it has parsed from a file.
constexpr size_t kMaxCaTextBytes = 32 << 10;
constexpr long kCaCacheSeconds = 60;

// libcurl's own reading of the host, which makes 127.0.0.1 of such spellings as 127.1.
bool IsOnLoopback(const std::string& url) {
  const std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> parsed(curl_url(), curl_url_cleanup);
  char* text = nullptr;
  if (curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK ||
      curl_url_get(parsed.get(), CURLUPART_HOST, &text, 0) != CURLUE_OK) {
    return false;
  }
  std::string host = ToLower(text);
  curl_free(text);
  if (host.starts_with('[')) host = host.substr(1, host.size() - 2);
  return IsLoopbackHost(host) || host.ends_with(".localhost");  // libcurl never looks those up.
}

// One request. libcurl keeps pointers to it and to its strings, so it never moves.
class Transfer {
 public:
  Transfer(CURLM* multi, HttpCallId id, HttpCall call, HttpHandlers handlers)
      : multi_(multi), id_(id), call_(std::move(call)), handlers_(std::move(handlers)) {
    KVKEEP_CHECK(easy_ != nullptr);
    call_.headers.emplace_back("Expect:");  // Or a large body would wait for a round trip.
    for (const std::string& header : call_.headers) {
      headers_ = curl_slist_append(headers_, header.c_str());
    }
    curl_easy_setopt(easy_, CURLOPT_URL, call_.url.c_str());
    curl_easy_setopt(easy_, CURLOPT_PROTOCOLS_STR, "http,https");
    // A proxy would see the prompts and the key, and could only reach its own loopback.
    if (IsOnLoopback(call_.url)) curl_easy_setopt(easy_, CURLOPT_PROXY, "");
    // A connection for each stream, so that none waits for another.
    curl_easy_setopt(easy_, CURLOPT_HTTP_VERSION, static_cast<long>(CURL_HTTP_VERSION_1_1));
    curl_easy_setopt(easy_, CURLOPT_HTTPHEADER, headers_);
    curl_easy_setopt(easy_, CURLOPT_USERAGENT, "kvkeep");
    curl_easy_setopt(easy_, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(easy_, CURLOPT_TIMEOUT_MS, static_cast<long>(call_.timeout.count()));
    curl_easy_setopt(easy_, CURLOPT_CONNECTTIMEOUT_MS,
                     static_cast<long>(call_.connect_timeout.count()));
    curl_easy_setopt(easy_, CURLOPT_TCP_KEEPALIVE, 1L);  // Finds out that a silent host has gone.
    curl_easy_setopt(easy_, CURLOPT_PRIVATE, this);
    curl_easy_setopt(easy_, CURLOPT_HEADERFUNCTION, &Transfer::WriteHeader);
    curl_easy_setopt(easy_, CURLOPT_HEADERDATA, this);
    curl_easy_setopt(easy_, CURLOPT_ERRORBUFFER, error_.data());
    curl_easy_setopt(easy_, CURLOPT_WRITEFUNCTION, &Transfer::Write);
    curl_easy_setopt(easy_, CURLOPT_WRITEDATA, this);
    SetCertificates();
    if (!call_.body.empty()) {
      curl_easy_setopt(easy_, CURLOPT_POSTFIELDSIZE_LARGE,
                       static_cast<curl_off_t>(call_.body.size()));
      curl_easy_setopt(easy_, CURLOPT_POSTFIELDS, call_.body.data());
    }
    KVKEEP_CHECK(curl_multi_add_handle(multi_, easy_) == CURLM_OK);
  }

  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;

  ~Transfer() {
    curl_multi_remove_handle(multi_, easy_);
    curl_easy_cleanup(easy_);
    curl_slist_free_all(headers_);
  }

  static HttpCallId IdOf(CURL* easy) {
    void* self = nullptr;
    curl_easy_getinfo(easy, CURLINFO_PRIVATE, &self);
    return static_cast<Transfer*>(self)->id_;
  }

  void SetPaused(bool paused) { curl_easy_pause(easy_, paused ? CURLPAUSE_RECV : CURLPAUSE_CONT); }

  void End(CURLcode code) const {
    handlers_.on_end({.end = Classify(code),
                      .status = status(),
                      .message = error_[0] != '\0' ? error_.data() : curl_easy_strerror(code)});
  }

 private:
  // libcurl gets the texts that were checked, so a file that is being replaced does no harm.
  void SetCertificates() {
    // libcurl does not read OpenSSL's variable, and its own default is where it was built.
    if (const char* file = std::getenv("SSL_CERT_FILE"); file != nullptr && *file != '\0') {
      curl_easy_setopt(easy_, CURLOPT_CAINFO, file);
    }
    if (!call_.tls) return;
    const auto set = [&](CURLoption option, const std::string& pem) {
      curl_blob blob{const_cast<char*>(pem.data()), pem.size(), CURL_BLOB_COPY};
      if (!pem.empty()) curl_easy_setopt(easy_, option, &blob);
    };
    const std::shared_ptr<const TlsCredentials> current = call_.tls->current();
    const TlsFiles& pem = current->pem;
    set(CURLOPT_SSLCERT_BLOB, pem.certificate);
    set(CURLOPT_SSLKEY_BLOB, pem.key.empty() ? pem.certificate : pem.key);
    // Or a libcurl that was built with the system's folder of CAs would trust those as well.
    if (!pem.ca.empty()) curl_easy_setopt(easy_, CURLOPT_CAPATH, nullptr);
    if (pem.ca.size() <= kMaxCaTextBytes) return set(CURLOPT_CAINFO_BLOB, pem.ca);
    curl_easy_setopt(easy_, CURLOPT_CAINFO, call_.tls->paths().ca.c_str());
    curl_easy_setopt(easy_, CURLOPT_CA_CACHE_TIMEOUT, kCaCacheSeconds);
  }

  // An empty line ends the head, and also an interim response such as 100.
  static size_t WriteHeader(char* line, size_t /*one*/, size_t size, void* self) {
    auto& transfer = *static_cast<Transfer*>(self);
    if (transfer.handlers_.on_head && transfer.status() >= 200 && Trim({line, size}).empty()) {
      std::exchange(transfer.handlers_.on_head, nullptr)(transfer.Head());
    }
    return size;
  }

  static size_t Write(char* bytes, size_t /*one*/, size_t size, void* self) {
    const auto& transfer = *static_cast<Transfer*>(self);
    return transfer.handlers_.on_data(transfer.status(), {bytes, size}) ? size
                                                                        : CURL_WRITEFUNC_ERROR;
  }

  HttpHead Head() const {
    HttpHead head{.status = status()};
    curl_header* header = nullptr;
    while ((header = curl_easy_nextheader(easy_, CURLH_HEADER, -1, header)) != nullptr) {
      head.headers.emplace_back(header->name, header->value);
    }
    return head;
  }

  int status() const {
    long status = 0;
    curl_easy_getinfo(easy_, CURLINFO_RESPONSE_CODE, &status);
    return static_cast<int>(status);
  }

  HttpEnd Classify(CURLcode code) const {
    if (code == CURLE_OK) return HttpEnd::kComplete;
    if (code == CURLE_WRITE_ERROR) return HttpEnd::kAbandoned;
    // By what was sent, since libcurl's codes do not tell a slow connection from a slow reply.
    long sent_bytes = 0;
    curl_easy_getinfo(easy_, CURLINFO_REQUEST_SIZE, &sent_bytes);
    if (sent_bytes == 0) return HttpEnd::kNoConnection;
    return code == CURLE_OPERATION_TIMEDOUT ? HttpEnd::kTimeout : HttpEnd::kBroken;
  }

  CURLM* multi_;
  HttpCallId id_;
  HttpCall call_;
  HttpHandlers handlers_;
  CURL* easy_ = curl_easy_init();
  curl_slist* headers_ = nullptr;
  std::array<char, CURL_ERROR_SIZE> error_ = {};
};

}  // namespace

Result<std::shared_ptr<TlsContext>> LoadClientTls(const TlsFiles& files) {
  if (files == TlsFiles()) return nullptr;
  return TlsContext::Load(TlsContext::Role::kClient, files);
}

struct HttpClient::State {
  CURLM* multi = nullptr;
  std::unordered_map<HttpCallId, std::unique_ptr<Transfer>> transfers;
  uint64_t num_started = 0;
};

HttpClient::HttpClient() : state_(std::make_unique<State>()) {
  KVKEEP_CHECK(curl_global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK);
  state_->multi = curl_multi_init();
  KVKEEP_CHECK(state_->multi != nullptr);
  curl_multi_setopt(state_->multi, CURLMOPT_MAXCONNECTS, kMaxKeptConnections);
}

HttpClient::~HttpClient() {
  state_->transfers.clear();
  curl_multi_cleanup(state_->multi);
  curl_global_cleanup();
}

HttpCallId HttpClient::Start(HttpCall call, HttpHandlers handlers) {
  const HttpCallId id{++state_->num_started};
  state_->transfers[id] =
      std::make_unique<Transfer>(state_->multi, id, std::move(call), std::move(handlers));
  return id;
}

HttpCallId HttpClient::Fetch(HttpCall call, size_t max_bytes,
                             std::function<void(const HttpOutcome&, std::string_view)> on_end) {
  const auto body = std::make_shared<std::string>();
  const auto keep = [body, max_bytes](int /*status*/, std::string_view bytes) {
    return body->append(bytes).size() <= max_bytes;
  };
  return Start(
      std::move(call),
      {.on_data = keep, .on_end = [body, on_end = std::move(on_end)](const HttpOutcome& outcome) {
         on_end(outcome, *body);
       }});
}

void HttpClient::Cancel(HttpCallId id) { state_->transfers.erase(id); }

void HttpClient::SetPaused(HttpCallId id, bool paused) {
  const auto found = state_->transfers.find(id);
  if (found != state_->transfers.end()) found->second->SetPaused(paused);
}

void HttpClient::Poll(std::chrono::milliseconds patience) {
  int count = 0;
  curl_multi_poll(state_->multi, nullptr, 0, static_cast<int>(patience.count()), nullptr);
  curl_multi_perform(state_->multi, &count);
  while (const CURLMsg* message = curl_multi_info_read(state_->multi, &count)) {
    // Taken out first, so that `on_end` may start and cancel calls.
    state_->transfers.extract(Transfer::IdOf(message->easy_handle))
        .mapped()
        ->End(message->data.result);
  }
}

void HttpClient::Wake() { curl_multi_wakeup(state_->multi); }

size_t HttpClient::num_active() const { return state_->transfers.size(); }

}  // namespace kvkeep
