#include "lib/store/backends.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <system_error>
#include <utility>

#include "lib/base/home.h"
#include "lib/store/cache_key.h"
#include "lib/store/disk/disk_store.h"
#include "lib/store/remote/format.h"
#include "lib/store/remote/remote_store.h"
#include "lib/store/socket/socket_store.h"

namespace kvkeep {
namespace {

namespace fs = std::filesystem;

fs::path Resolved(const fs::path& path) {
  std::error_code ignored;  // Opening the path reports it.
  return fs::weakly_canonical(fs::absolute(path, ignored), ignored);
}

bool IsInside(const fs::path& path, const fs::path& directory) {
  const fs::path relative = Resolved(path).lexically_relative(Resolved(directory));
  return !relative.empty() && *relative.begin() != "..";
}

Status CheckOptions(const TierOptions& options, int64_t row_bytes) {
  if (options.ram_bytes != 0 && options.ram_bytes < row_bytes) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("a RAM cache of {} bytes is too small: one block takes {}",
                            options.ram_bytes, row_bytes));
  }
  if (!options.remote_url.empty() && options.key_file.empty()) {
    return Fail(ErrorCode::kInvalidArgument,
                "a remote cache needs a key file, the same on every server that shares it");
  }
  if (!options.store_socket.empty() && !options.remote_url.empty()) {
    return Fail(ErrorCode::kInvalidArgument,
                "a store's socket takes the place of a remote cache: give that to the store");
  }
  if (options.timeout.count() <= 0 || options.disk_write_bytes_per_second < 0) {
    return Fail(ErrorCode::kInvalidArgument, "the cache's timeout and write rate must be positive");
  }
  return {};
}

// Sets the cache key and the ledger's folder. With no store it makes no key, but takes one that is
// there, so that an erasure also reaches what an earlier run stored.
Status LoadState(const TierOptions& options, KeyUse key_use, TierBackends& backends) {
  const bool has_store = key_use == KeyUse::kAlways || HasStore(options);
  const bool is_default = options.state_directory.empty();
  const auto notify = [&](std::string_view notice) { backends.notices.emplace_back(notice); };
  const Result<fs::path> state =
      is_default ? OpenStateDirectory(notify) : Resolved(options.state_directory);
  if (!state && state.error().code != ErrorCode::kUnavailable) return Fail(state.error());
  if (state) backends.state_directory = *state;
  if (!state && options.key_file.empty()) return has_store ? Fail(state.error()) : Status();
  fs::path key_file = options.key_file;
  if (key_file.empty()) {
    key_file = is_default ? DefaultCacheKeyFile(*state) : *state / kCacheKeyFile;
  }
  if (!has_store && options.key_file.empty() && !ReadCacheKey(key_file)) return {};
  if (state) backends.ledger_directory = *state / kErasuresFolder;

  // A copy of the cache folder must not bring its key along, nor a restored one its old ledger.
  for (const fs::path& path : {key_file, backends.ledger_directory}) {
    if (!options.disk_directory.empty() && !path.empty() &&
        IsInside(path, options.disk_directory)) {
      return Fail(ErrorCode::kInvalidArgument,
                  fmt::format("{} must not be inside the cache folder {}: give the cache a folder "
                              "of its own",
                              path.string(), options.disk_directory.string()));
    }
  }
  return (options.key_file.empty() ? ReadOrMakeCacheKey(key_file) : ReadCacheKey(key_file))
      .map([&](const Digest& key) { backends.cache_key = key; });
}

}  // namespace

Result<TierBackends> OpenBackends(const TierOptions& options,
                                  const BlockStoreOptions& store_options,
                                  const std::vector<int64_t>& size_class_bytes, KeyUse key_use) {
  const int64_t row_bytes = std::reduce(size_class_bytes.begin(), size_class_bytes.end());
  if (Status valid = CheckOptions(options, row_bytes); !valid) return Fail(valid.error());

  TierBackends backends;
  if (options.ram_bytes > 0) {
    auto ram = RamStore::Create(size_class_bytes, options.ram_bytes);
    if (!ram) return Fail(ram.error());
    backends.ram = std::move(*ram);
  }
  if (Status loaded = LoadState(options, key_use, backends); !loaded) return Fail(loaded.error());
  if (!options.disk_directory.empty()) {
    auto disk = OpenDiskStore({options.disk_directory, options.disk_bytes, store_options});
    if (!disk) return Fail(disk.error());
    backends.stores.push_back({"disk", Keyring::Reach::kLocal, std::move(*disk),
                               options.disk_write_bytes_per_second, options.disk_bytes,
                               Resolved(options.disk_directory)});
  }
  if (!options.remote_url.empty()) {
    const Digest group =
        Hasher().Add("cache_key", backends.cache_key).Add("purpose", "owners").Finish();
    auto remote = OpenRemoteStore({options.remote_url, store_options, group});
    if (!remote) return Fail(remote.error());
    backends.stores.push_back({.name = "remote",
                               .reach = Keyring::Reach::kShared,
                               .store = std::move(*remote),
                               .location = *DescribeRemoteUrl(options.remote_url),
                               .block_header_bytes = remote::kHeaderBytes});
  }
  if (!options.store_socket.empty()) {
    std::error_code ignored;  // Connecting reports it.
    const fs::path path = fs::absolute(options.store_socket, ignored);
    auto store = OpenSocketStore({path, Keyring::IdOf(backends.cache_key), store_options.ttl});
    if (!store) return Fail(store.error());
    backends.stores.push_back({.name = "store",
                               .reach = Keyring::Reach::kShared,
                               .store = std::move(*store),
                               .location = path});
  }
  return backends;
}

}  // namespace kvkeep
