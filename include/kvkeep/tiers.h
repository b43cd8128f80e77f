// The optional tiers below the pool: host memory, a folder on disk, and Valkey or Redis. Plain
// values. Blocks leave the process encrypted, and are verified when they come back. A tier that is
// slow, damaged or absent is a counted miss, and never an error.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace kvkeep {

struct TierOptions {
  int64_t ram_bytes = 0;  // 0 is no RAM tier.

  std::filesystem::path disk_directory;     // Empty is no disk tier.
  int64_t disk_bytes = 0;                   // A hard limit on everything in the folder.
  int64_t disk_write_bytes_per_second = 0;  // 0 is no limit.

  // redis://[[user]:password@]host[:port][/db]. Needs `key_file`. For TLS it is rediss://, and may
  // end in ?ssl_ca_certs=FILE&ssl_certfile=FILE&ssl_keyfile=FILE. Those are read for each
  // connection.
  std::string remote_url;

  // At least 32 secret bytes. If empty, a key is made once in `state_directory`.
  std::filesystem::path key_file;
  // Holds that key, and the record of erasures. If empty, it is $XDG_STATE_HOME/kvkeep, else
  // $KVKEEP_HOME, else ~/.local/state/kvkeep.
  std::filesystem::path state_directory;

  // The most that slow tiers may add to the time that a request would take with no cache.
  std::chrono::milliseconds timeout{250};

  // The socket of a `kvkeep store`. For an engine it is one more tier, in the place of
  // `remote_url`, and both must have the same cache key.
  std::filesystem::path store_socket;
};

// A snapshot of one tier.
struct TierStats {
  std::string name;            // "ram", "disk", "remote" or "store".
  int64_t capacity_bytes = 0;  // These two are not known for the last two.
  int64_t stored_bytes = 0;
  int64_t pending_blocks = 0;  // Waiting to be written.

  // Totals since the start.
  int64_t hit_blocks = 0;
  int64_t hit_bytes = 0;
  int64_t missed_blocks = 0;    // Asked for, and absent, damaged or late.
  int64_t bypassed_blocks = 0;  // Present, but recomputed because that was quicker.
  int64_t loads = 0;
  double load_seconds = 0;
  int64_t written_bytes = 0;
  int64_t unwritten_blocks = 0;  // Lost to a fault, or evicted before their turn.
  int64_t evicted_blocks = 0;
  int64_t errors = 0;

  int64_t pending_erasures = 0;  // Above 0 while the tier has an erasure to finish.
  int64_t declined_blocks = 0;   // A total: not worth a write to a disk that was full or behind.
};

// The tenant's blocks can no longer be used by this engine, whatever the lists say. An erased tier
// does not get them back by a restart or a failover.
struct ErasureReport {
  std::vector<std::string> erased_tiers;   // An engine's "pool" is always among them.
  std::vector<std::string> pending_tiers;  // Not finished in time. The engine keeps trying.
};

}  // namespace kvkeep
