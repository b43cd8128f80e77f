// A real valkey-server on a free loopback port, which dies with this object or with this process.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>
#include <vector>

#include "support/temp_dir.h"

namespace kvkeep::remote {

class ValkeyServer {
 public:
  explicit ValkeyServer(std::vector<std::string> flags = {});
  ~ValkeyServer();
  ValkeyServer(const ValkeyServer&) = delete;

  void Kill();
  void Restart();  // On the same port, with only the keys that it has saved.
  void Signal(int signal) const;

  // Runs a command over a connection of its own. Gives an array's elements one to a line.
  std::string Call(const std::vector<std::string>& words) const;
  // The number after `label` in INFO, or 0.
  int64_t Stat(const std::string& label) const;

  int port() const { return port_; }
  int bus_port() const { return bus_port_; }
  std::string url(const std::string& login = "") const;

 private:
  bool Start();

  const std::vector<std::string> flags_;
  const TempDir folder_;
  int port_ = 0;
  int bus_port_ = 0;
  pid_t pid_ = 0;
};

}  // namespace kvkeep::remote
