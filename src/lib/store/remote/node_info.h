// What one server says of itself in INFO. A plain value.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/result.h"
#include "lib/store/remote/batch.h"

namespace kvkeep::remote {

class NodeInfo {
 public:
  // "default" has all that any caller needs.
  static Result<NodeInfo> Ask(Servers& servers, const Endpoint& node, std::string_view section,
                              Deadline deadline);

  const Endpoint& node() const { return node_; }

  // Empty, and 0, for a field that it lacks.
  std::string Text(std::string_view field) const;
  int64_t Number(std::string_view field) const;

  // Those that are connected to it.
  std::vector<Endpoint> Replicas() const;

 private:
  Endpoint node_;
  std::map<std::string, std::string, std::less<>> fields_;
};

}  // namespace kvkeep::remote
