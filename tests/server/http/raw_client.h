// A blocking client on loopback that sends and receives exact bytes.
#pragma once

#include <arpa/inet.h>
#include <fmt/format.h>
#include <gtest/gtest.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <string>
#include <string_view>

namespace kvkeep {

class RawClient {
 public:
  explicit RawClient(uint16_t port) : fd_(socket(AF_INET, SOCK_STREAM, 0)) {
    const timeval patience{.tv_sec = 30};
    setsockopt(fd_, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    const sockaddr_in address{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
    connected_ = connect(fd_, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0;
  }
  RawClient(const RawClient&) = delete;
  ~RawClient() { close(fd_); }

  bool connected() const { return connected_; }

  RawClient& Send(std::string_view bytes) {
    EXPECT_EQ(send(fd_, bytes.data(), bytes.size(), MSG_NOSIGNAL), bytes.size());
    return *this;
  }

  void StopSending() { shutdown(fd_, SHUT_WR); }

  // Empty once the server has closed the connection.
  std::string ReadSome() {
    std::array<char, 4096> buffer{};
    const ssize_t size = recv(fd_, buffer.data(), buffer.size(), 0);
    EXPECT_FALSE(size < 0 && errno == EAGAIN) << "timed out";
    return size > 0 ? std::string(buffer.data(), size) : "";
  }

  // With no marker, until the server closes the connection.
  std::string Read(std::string_view marker = {}) {
    std::string text;
    while (marker.empty() || text.find(marker) == std::string::npos) {
      const std::string more = ReadSome();
      if (more.empty()) break;
      text += more;
    }
    return text;
  }

 private:
  int fd_;
  bool connected_ = false;
};

inline std::string Post(std::string_view path, std::string_view body) {
  return fmt::format("POST {} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{}", path, body.size(), body);
}

}  // namespace kvkeep
