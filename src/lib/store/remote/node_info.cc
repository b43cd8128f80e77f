#include "lib/store/remote/node_info.h"

#include <algorithm>
#include <charconv>
#include <optional>

#include "lib/base/strings.h"

namespace kvkeep::remote {
namespace {

// Of text such as "a=1,b=2", or lines such as "a:1".
std::map<std::string, std::string, std::less<>> SplitFields(std::string_view text, char separator,
                                                            char equals) {
  std::map<std::string, std::string, std::less<>> fields;
  while (!text.empty()) {
    const std::string_view field = text.substr(0, text.find(separator));
    text.remove_prefix(std::min(field.size() + 1, text.size()));
    if (const size_t at = field.find(equals); at != std::string_view::npos) {
      fields.emplace(field.substr(0, at), Trim(field.substr(at + 1)));
    }
  }
  return fields;
}

}  // namespace

Result<NodeInfo> NodeInfo::Ask(Servers& servers, const Endpoint& node, std::string_view section,
                               Deadline deadline) {
  NodeInfo info;
  info.node_ = node;
  const Status status = RunOne(servers, {.node = node, .head = Encode({"INFO", section})}, deadline,
                               [&](size_t, const Reply& reply) {
                                 info.fields_ = SplitFields(reply.text, '\n', ':');
                                 return reply.kind == Reply::Kind::kString;
                               });
  return status.map([&] { return std::move(info); });
}

std::string NodeInfo::Text(std::string_view field) const {
  const auto found = fields_.find(field);
  return found == fields_.end() ? "" : found->second;
}

int64_t NodeInfo::Number(std::string_view field) const {
  const std::string text = Text(field);
  int64_t number = 0;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return number;
}

std::vector<Endpoint> NodeInfo::Replicas() const {
  std::vector<Endpoint> replicas;
  for (int i = 0; fields_.contains("slave" + std::to_string(i)); ++i) {
    auto replica = SplitFields(Text("slave" + std::to_string(i)), ',', '=');
    // The address is as the node sees it.
    const bool beside = replica["ip"] == "127.0.0.1" || replica["ip"] == "::1";
    // A tool that only downloads a snapshot has no port.
    if (const std::optional<Endpoint> endpoint = MakeEndpoint(
            beside ? node_.host : replica["ip"], ParseNumber(replica["port"]).value_or(0))) {
      replicas.push_back(*endpoint);
    }
  }
  return replicas;
}

}  // namespace kvkeep::remote
