// The part of a connection that lies between its socket and HTTP where there is TLS.
#include <spdlog/spdlog.h>

#include <boost/asio/post.hpp>
#include <tuple>
#include <utility>

#include "server/http/http_connection.h"

namespace kvkeep {

void HttpConnection::Decrypt(std::string_view received) {
  if (!tls_) return BeginHandshake(received);
  if (state_ == State::kHandshaking) return ContinueHandshake(std::string(received));
  std::string plain;
  std::string wire;
  const Status status = tls_->Receive(received, plain, wire);
  if (!status) return Close();
  OnDecrypted(status, plain, std::move(wire));
}

void HttpConnection::BeginHandshake(std::string_view received) {
  if (!BeginsTlsHandshake(received)) {
    return Refuse(ErrorResponse(400, "This port speaks TLS: begin the URL with https://.", {},
                                "https_required"));
  }
  state_ = State::kHandshaking;
  SetDeadline(context_.limits.request_timeout);
  tls_ = std::make_shared<TlsSession>(*context_.tls);
  ContinueHandshake(std::string(received));
}

void HttpConnection::ContinueHandshake(std::string received) {
  handshake_job_ = context_.handshakes->Post(
      {}, [&io = context_.io, weak = weak_from_this(), tls = tls_, received = std::move(received)] {
        std::string plain;
        std::string wire;
        Status status = tls->Receive(received, plain, wire);
        boost::asio::post(io, [weak, status = std::move(status), plain = std::move(plain),
                               wire = std::move(wire)]() mutable {
          const auto self = weak.lock();
          if (!self || self->state_ == State::kClosed) return;
          self->handshake_job_.reset();
          self->OnDecrypted(status, plain, std::move(wire));
          self->AwaitInput();
        });
      });
}

void HttpConnection::OnDecrypted(const Status& status, std::string_view plain, std::string wire) {
  if (!status) {
    ReportHandshake(status.error());
    state_ = State::kRefused;
    return WriteWire(std::move(wire));  // The alert tells the client why.
  }
  if (tls_->has_peer_finished()) {
    FinishTls();
    return Close();
  }
  if (state_ == State::kHandshaking && tls_->is_established()) {
    state_ = State::kIdle;
    idle_since_ = std::chrono::steady_clock::now();
    keyless_steps_ = 0;
    LimitIdleTime();
  }
  if (!wire.empty()) {
    // A client may ask for new keys again and again, and read none of the answers.
    if (std::ssize(unsent_) > context_.limits.max_unsent_event_bytes) return Close();
    WriteWire(std::move(wire));
  }
  if (!plain.empty()) TakeInput(plain);
}

void HttpConnection::ReportHandshake(const Error& error) {
  constexpr std::chrono::seconds kPause{10};
  const Instant now = std::chrono::steady_clock::now();
  if (now < context_.next_tls_warning_at) return;
  context_.next_tls_warning_at = now + kPause;
  boost::system::error_code ignored;
  spdlog::warn("A client at {}: {}", socket_.remote_endpoint(ignored).address().to_string(),
               error.message);
}

bool HttpConnection::LacksCertificate() {
  return tls_ && !context_.tls->paths().ca.empty() && !tls_->IsClientTrusted();
}

// For a connection that is about to be closed between requests, so it waits for nothing.
void HttpConnection::FinishTls() {
  if (!tls_ || state_ != State::kIdle || !writing_.empty()) return;
  std::string wire;
  tls_->Finish(wire);
  boost::system::error_code ignored;
  std::ignore = socket_.write_some(boost::asio::buffer(wire), ignored);
}

}  // namespace kvkeep
