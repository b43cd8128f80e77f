"""Paged KV with prefix reuse, forks, tiers and tenants, for an engine that has its own loop."""

import logging
import re
import weakref
from collections.abc import Iterable, Mapping
from typing import Self, SupportsIndex

from kvkeep import _native
from kvkeep.errors import InvalidArgumentError
from kvkeep.layout import Layout
from kvkeep.step import Step
from kvkeep.tiers import ErasureReport, Stats, Tiers, TierStats

_log = logging.getLogger("kvkeep")


class Sequence:
    """Tokens, and the KV of those that are computed. It is freed when nothing refers to it."""

    def __init__(self, cache: "PagedCache", id: int, cached: int, restored: dict[str, int]) -> None:
        self._cache = cache
        self._id = id
        self._free = weakref.finalize(self, cache._native.free, id)
        # Tokens that it began with as computed. Never the last, whose logits the engine needs.
        self.cached_tokens = cached
        self.restored_tokens = restored  # Those of them that came from below the pool, by tier.

    @property
    def tokens(self) -> int:
        return self._cache._native.length(self._id)[0]

    @property
    def computed_tokens(self) -> int:
        return self._cache._native.length(self._id)[1]

    @property
    def chunk_end(self) -> int:
        """Where its next step should end at the latest: at the next checkpoint of recurrent state,
        or else at `tokens`. A longer step is as right, but takes no checkpoint there."""
        return self._cache._native.length(self._id)[2]

    def extend(self, tokens: Iterable[SupportsIndex]) -> None:
        """Adds tokens to be computed, such as one that was just sampled."""
        self._cache._native.extend(self._id, _listed(tokens))

    def fork(self) -> "Sequence":
        """A sequence that shares all that is computed. Whichever writes to a block copies it."""
        fork = self._cache._native.fork(self._id)
        return Sequence(self._cache, fork, self.cached_tokens, self.restored_tokens)

    def free(self) -> None:
        """Its full blocks stay cached. If it is in a step, they are let go when that ends."""
        self._free()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.free()


class PagedCache:
    """Owns the KV memory. Safe from any thread; steps on different sequences may run at once.

    Blocks are reused only where `model_identity` is equal, so it must cover the weights' content
    and every setting that changes keys, values or state. A size is bytes, or text such as "2GiB".
    `device` is "cpu", "cuda" or "cuda:N". `kv_constants` come from a `Calibration`.
    docs/internals/library.md has the other options. The tiers' faults go to the logger "kvkeep".
    """

    def __init__(
        self,
        layout: Layout,
        *,
        model_identity: str,
        kv_cache_bytes: int | str,
        device: str = "cpu",
        threads: int = 1,
        tiers: Tiers | None = None,
        kv_constants: bytes = b"",
        enable_prefix_caching: bool = True,
        cache_ttl_seconds: float = 0,
        cache_quota_bytes: Mapping[str, int | str] | None = None,
        numerics_id: str = "",
    ) -> None:
        self._gpu = _gpu_index(str(device))
        arguments = locals() | {
            "gpu": self._gpu,
            "tiers": vars(tiers or Tiers()),
            "cache_quota_bytes": dict(cache_quota_bytes or {}),
        }
        self.layout = layout
        self._native = _native.open_cache(layout._native, arguments)
        self._close = weakref.finalize(self, _close, self._native)
        _log_notices(self._native)

    def allocate(
        self,
        tokens: Iterable[SupportsIndex],
        *,
        tenant: str = "",
        cache_salt: str = "",
        resume_points: Iterable[SupportsIndex] = (),
    ) -> Sequence:
        """Starts a sequence from the longest prefix of `tokens` that the pool or a tier has.

        Sequences share blocks only if both `tenant` and `cache_salt` are equal. `resume_points`
        are positions at which later prompts are likely to part from this one, such as the end of
        its system prompt: sliding and recurrent layers keep what a hit there needs.
        """
        arguments = locals() | {"tokens": _listed(tokens), "resume_points": _listed(resume_points)}
        sequence = Sequence(self, *self._native.allocate(arguments))
        _log_notices(self._native)
        return sequence

    def step(self, *parts: Sequence | tuple[Sequence, int], stream: int = 0) -> Step:
        """Begins a pass over each sequence's tokens that are not computed, or so many of them.

        With recurrent layers, a sequence that is given no count goes only to its `chunk_end`. If
        live sequences leave no room, it raises CacheFullError and reserves nothing. On a GPU,
        kernels run on `stream`, the address of a cudaStream_t.
        """
        shares = [part if isinstance(part, tuple) else (part, 0) for part in parts]
        if not all(isinstance(one, Sequence) and one._cache is self for one, _ in shares):
            raise InvalidArgumentError("each part of a step must be a sequence of this cache")
        ids = [(sequence._id, tokens) for sequence, tokens in shares]
        return Step(self._native.begin_step(ids, stream), shares, self._gpu)

    def flush(self, timeout_seconds: float = 30) -> None:
        """Waits until the slow tiers have every block and erasure, or raises UnavailableError.
        A full disk chooses among a sequence's blocks when it is freed."""
        try:
            self._native.flush(timeout_seconds)
        finally:
            _log_notices(self._native)

    def erase(self, tenant: str) -> ErasureReport:
        """Erases a tenant's blocks in every tier, for good."""
        return ErasureReport(*self._native.erase(tenant))

    def reset_prefix_cache(self) -> None:
        """Forgets every block in the pool and the RAM tier."""
        self._native.reset_prefix_cache()

    def stats(self) -> Stats:
        pool, tiers = self._native.stats()
        _log_notices(self._native)
        return Stats(**pool, tiers={name: TierStats(**tier) for name, tier in tiers.items()})

    def close(self) -> None:
        """Writes out what the tiers lack, and gives up the memory and the disk folder.

        That also happens when nothing refers to the cache, and when Python exits.
        """
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _listed(tokens: Iterable[SupportsIndex]) -> object:
    """An array's own elements would hide whether they are whole, and be slow to fetch."""
    return tokens.tolist() if hasattr(tokens, "tolist") else list(tokens)


def _gpu_index(device: str) -> int | None:
    if device == "cpu":
        return None
    if match := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", device):
        return int(match[1] or 0)
    raise InvalidArgumentError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}")


def _log_notices(cache: _native.Cache) -> None:
    for notice in cache.take_notices():
        _log.warning("%s", notice)


def _close(cache: _native.Cache) -> None:
    cache.close()
    _log_notices(cache)
