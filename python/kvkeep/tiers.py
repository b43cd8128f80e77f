"""The optional tiers below the pool, and what a cache reports of them and of itself."""

from dataclasses import dataclass, field
from os import PathLike


@dataclass(frozen=True, kw_only=True)
class Tiers:
    """Host memory, a folder on disk, and Valkey or Redis. A size is bytes, or such as "2GiB"."""

    ram_bytes: int | str = 0
    disk_directory: str | PathLike[str] | None = None
    disk_bytes: int | str = 0  # A hard limit on everything in the folder.
    disk_write_bytes_per_second: int | str = 0  # 0 is no limit.
    # redis://[[user]:password@]host[:port][/db]. Needs `key_file`. For TLS it is rediss://, and may
    # end in ?ssl_ca_certs=FILE&ssl_certfile=FILE&ssl_keyfile=FILE.
    remote_url: str = field(default="", repr=False)
    # At least 32 secret bytes. By default, a key is made once in `state_directory`.
    key_file: str | PathLike[str] | None = None
    # Holds that key, and the record of erasures. By default, it is $XDG_STATE_HOME/kvkeep, else
    # $KVKEEP_HOME, else ~/.local/state/kvkeep.
    state_directory: str | PathLike[str] | None = None
    # The most that slow tiers may add to the time that a prompt would take with no cache.
    timeout_seconds: float = 0.25
    # The socket of a `kvkeep store`. For a cache it is one more tier, in the place of `remote_url`,
    # and both must have the same cache key.
    store_socket: str | PathLike[str] | None = None


@dataclass(frozen=True)
class TierStats:
    capacity_bytes: int  # These two are not known for "remote" and "store".
    stored_bytes: int
    pending_blocks: int  # Waiting to be written.

    # Totals since the start.
    hit_blocks: int
    hit_bytes: int
    missed_blocks: int  # Asked for, and absent, damaged or late.
    bypassed_blocks: int  # Present, but recomputed because that was quicker.
    loads: int
    load_seconds: float
    written_bytes: int
    unwritten_blocks: int  # Lost to a fault, or evicted before their turn.
    evicted_blocks: int
    errors: int

    pending_erasures: int = 0  # Above 0 while the tier has an erasure to finish.
    declined_blocks: int = 0  # A total: not worth a write to a disk that was full or behind.


@dataclass(frozen=True)
class Stats:
    sequences: int

    # free + cached + held = capacity.
    capacity_bytes: int
    free_bytes: int
    cached_bytes: int  # Reusable, and held by no sequence.
    held_bytes: int
    checkpoint_bytes: int  # The part of the last two that is checkpoints of recurrent state.

    # Totals since the start.
    computed_tokens: int
    prefix_cache_queries: int  # Tokens given to `allocate`.
    prefix_cache_hits: int  # Those of them that were cached.

    tiers: dict[str, TierStats]  # Those of "ram", "disk", "remote" and "store" that are on.


@dataclass(frozen=True)
class ErasureReport:
    """The tenant's blocks can no longer be used by this cache, whatever the lists say."""

    erased_tiers: list[str]  # A cache's "pool" is always among them.
    pending_tiers: list[str]  # Not finished in time. The cache keeps trying.
