// A BlockStore on Valkey or Redis, one node or a cluster: see docs/internals/remote-tier.md.
// Thread-safe, and Read's callback may call the store.
//
// A quota counts each block with its header. When part of a cluster is out of reach, Contains
// reports its blocks as absent and fails only if no node answered; the other calls do all that they
// can on the remaining nodes, and then fail.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "kvkeep/result.h"
#include "lib/store/block_store.h"

namespace kvkeep {

struct RemoteStoreOptions {
  std::string url;  // redis[s]://[[user]:password@]host[:port][/db][?query], or valkey[s]://
  BlockStoreOptions store;
  // The same for all that have one cache key. Without it, no list of owners is kept.
  std::optional<Digest> group;
};

// Fails only as CheckRemoteUrl does. Connections are made when they are needed.
Result<std::unique_ptr<BlockStore>> OpenRemoteStore(const RemoteStoreOptions& options);

// Also reads the certificates that it names.
Status CheckRemoteUrl(std::string_view url);

// Validates `url`, and gives it without the password, for logs.
Result<std::string> DescribeRemoteUrl(std::string_view url);

}  // namespace kvkeep
