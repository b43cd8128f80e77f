"""Opaque values under keys, in RAM, on disk and in Valkey: in this process, or in a daemon."""

import enum
import logging
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from kvkeep import _native
from kvkeep.tiers import ErasureReport, Tiers, TierStats

_log = logging.getLogger("kvkeep")

MAX_VALUE_BYTES = 128 << 20

Key = bytes | str  # Up to 1,024 bytes. Text stands for its UTF-8.


class Outcome(enum.Enum):
    """What became of one key. Only OK is true."""

    OK = 0  # It is present, was read, or was taken for writing.
    ABSENT = 1  # Never written, or evicted, expired or erased.
    DAMAGED = 2  # It failed verification, and was dropped.
    WRONG_SIZE = 3  # The value is whole, but not of the buffer's size.
    UNAVAILABLE = 4  # The store is absent, stalled or too busy.
    REFUSED = 5  # For its token, its owner's quota, or a size that no tier takes.
    CANCELLED = 6

    def __bool__(self) -> bool:
        return self is Outcome.OK


_OUTCOMES = tuple(Outcome)


@dataclass(frozen=True)
class OwnerToken:
    """Lets one process name an owner to another, through hands that may not choose one."""

    text: str
    epoch: int  # 0 until the owner's first erasure, and higher after each.


@dataclass(frozen=True)
class StoreStats:
    """One Store's own calls since it was opened, in keys."""

    lookups: dict[Outcome, int]
    reads: dict[Outcome, int]
    writes: dict[Outcome, int]
    read_bytes: int
    written_bytes: int


class Operation:
    """A call under way. It goes on, and keeps its buffers, even if nothing refers to it."""

    def __init__(self, native: _native.Operation) -> None:
        self._native = native

    def done(self) -> bool:
        """Whether the buffers are the caller's again, as they soon are even if the store hangs."""
        return self._native.done()

    def result(self) -> list[Outcome]:
        """Waits, and gives each key's outcome. A buffer whose read is not OK holds nothing."""
        while not self._native.wait(0.1):  # In parts, so that Ctrl-C gets through.
            pass
        return [_OUTCOMES[code] for code in self._native.outcomes()]

    def cancel(self) -> None:
        """Makes it done. It waits for no I/O."""
        self._native.cancel()

    @property
    def seconds(self) -> float:
        """From the call until it was done, or until now."""
        return self._native.seconds()


class Store:
    """A cache of values of up to 128 MiB. Safe from any thread, and it works without the GIL.

    Any value may be gone, and a key that is present is not written again. A store that is absent,
    stalled or full, and a damaged value, are counted misses and raise nothing. Faults go to the
    logger "kvkeep". `Tiers(store_socket=...)` uses the tiers and limits of a `kvkeep store`.

    Values are shared only where `owner` and `namespace` are both equal, so the latter must cover
    all that they depend on and the keys do not. A `token` takes the place of `owner`. Give a
    prompt's keys in order: the first is kept longest. A buffer is anything contiguous with Python's
    buffer protocol, of its value's size, and must be left alone until the operation is done.
    """

    def __init__(
        self,
        tiers: Tiers,
        *,
        cache_ttl_seconds: float = 0,
        cache_quota_bytes: Mapping[str, int | str] | None = None,
    ) -> None:
        self._native = _native.open_store(
            {
                "tiers": vars(tiers),
                "cache_ttl_seconds": cache_ttl_seconds,
                "cache_quota_bytes": dict(cache_quota_bytes or {}),
            }
        )
        self._close = weakref.finalize(self, _close, self._native)
        _log_notices(self._native)

    def lookup(
        self,
        keys: Iterable[Key],
        *,
        owner: str = "default",
        namespace: Key = b"",
        token: str | None = None,
    ) -> Operation:
        """Eviction takes it for a request's arrival, so make one for each, of its whole prompt."""
        return self._started(self._native.lookup((owner, namespace, token), keys))

    def read(
        self,
        keys: Iterable[Key],
        buffers: Iterable[object],
        *,
        owner: str = "default",
        namespace: Key = b"",
        token: str | None = None,
    ) -> Operation:
        return self._started(self._native.read((owner, namespace, token), keys, buffers))

    def write(
        self,
        keys: Iterable[Key],
        values: Iterable[object],
        *,
        owner: str = "default",
        namespace: Key = b"",
        token: str | None = None,
    ) -> Operation:
        return self._started(self._native.write((owner, namespace, token), keys, values))

    def renew(
        self,
        keys: Iterable[Key],
        *,
        owner: str = "default",
        namespace: Key = b"",
        token: str | None = None,
    ) -> Operation:
        """Says that a request is done with these keys, as a read or a write does, and that each
        follows the one before. It is no new request. OK means only that the store has heard."""
        return self._started(self._native.renew((owner, namespace, token), keys))

    def stats(self) -> StoreStats:
        """It never waits, unlike the next four, which raise UnavailableError with no store."""
        _log_notices(self._native)
        lookups, reads, writes, read_bytes, written_bytes = self._native.stats()
        return StoreStats(_named(lookups), _named(reads), _named(writes), read_bytes, written_bytes)

    def tier_stats(self) -> dict[str, TierStats]:
        return {name: TierStats(**tier) for name, tier in self._native.tier_stats().items()}

    def flush(self) -> None:
        """Waits until the writes that were begun before it are in their tiers, durably."""
        self._native.flush()
        _log_notices(self._native)

    def erase(self, owner: str = "default") -> ErasureReport:
        """Deletes all the owner's values, in every namespace, and ends its tokens."""
        return ErasureReport(*self._native.erase(owner))

    def issue_token(self, owner: str = "default", *, quota_bytes: int | str = 0) -> OwnerToken:
        """Writes under the token keep the owner within the quota too, unless that is 0."""
        return OwnerToken(*self._native.issue_token(owner, quota_bytes))

    def close(self) -> None:
        """Finishes the writes that were begun, and cancels all else."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _started(self, operation: _native.Operation) -> Operation:
        _log_notices(self._native)
        return Operation(operation)


def _named(counts: list[int]) -> dict[Outcome, int]:
    return dict(zip(Outcome, counts, strict=True))


def _log_notices(native: _native.Store) -> None:
    for notice in native.take_notices():
        _log.warning("%s", notice)


def _close(native: _native.Store) -> None:
    native.close()
    _log_notices(native)
