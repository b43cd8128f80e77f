"""The calls that SGLang's cache controller makes of a storage back end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from sglang.srt.mem_cache import hicache_storage

from kvkeep._plugins.identity import namespace
from kvkeep._plugins.options import StoreOptions
from kvkeep.errors import InvalidArgumentError, UnsupportedError
from kvkeep.sglang import engine, ranks
from kvkeep.sglang.client import PageClient
from kvkeep.sglang.metrics import Metrics
from kvkeep.sglang.pages import Pages, PoolPages, bytes_of, pages_of
from kvkeep.sglang.version import check_version

_KV = "kv"  # The pool that the plain and _v1 calls are about.
# Members of the extra config that SGLang reads, and may leave in it.
_SGLANG_OPTIONS = {
    *("backend_name", "module_path", "class_name", "interface_v1", "allocator"),
    *("prefetch_threshold", "prefetch_timeout_base", "prefetch_timeout_per_ki_token"),
    "hicache_storage_pass_prefix_keys",
}
# A decode server's scheduler makes one look-up itself, under this id.
_SCHEDULER_REQUEST = "__storage_hit_query__"

_Pages = TypeVar("_Pages", bound=Pages, covariant=True)


@dataclass(frozen=True)
class _Pool(Generic[_Pages]):
    pages: _Pages
    namespace: bytes


class KvkeepStorage(hicache_storage.HiCacheStorage):
    """One rank's pages in a kvkeep store. A store that is absent, stalled or full, and a damaged
    page, are misses. SGLang waits for look-ups, reads and writes on threads of their own."""

    rank_keyed_mha_drafts = True

    def __init__(self, storage_config: hicache_storage.HiCacheStorageConfig, _: object = None):
        check_version()
        _check_key_scheme(storage_config)
        given = storage_config.extra_config or {}
        own = {name: given[name] for name in given.keys() - _SGLANG_OPTIONS}
        self._options = ranks.own_share(StoreOptions.parse(own), storage_config)
        self._config = storage_config
        self._model = engine.model_facts(storage_config.model_name, self._options.weights_id)
        self._pools: dict[str, _Pool[PoolPages]] = {}
        self._unregistered = _Pool(Pages(), self._namespace(_KV, None, Pages()))
        self._metrics = Metrics() if storage_config.enable_storage_metrics else None
        self._client = PageClient(self._options.open(), self._metrics)

        # SGLang has only TP rank 0 write MLA's KV, which leaves nothing for a rank with its own
        # tiers, or with another CP rank's part of each page.
        self.requires_rank_local_backup = not self._options.socket or self._config.attn_cp_size > 1
        given.setdefault("interface_v1", 1)  # The controller reads it next, to choose zero-copy.

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        self._register(_KV, mem_pool_host)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        self._register(str(host_pool_name), host_pool)

    # Look-ups.

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        return _leading(self._present(self._kv(), keys, extra_info))

    def batch_exists_v2(
        self, keys: list[str], pool_transfers: Sequence[Any] | None = None, extra_info: Any = None
    ) -> hicache_storage.PoolTransferResult:
        """Gives every length at which all pools can resume, since ranks must agree on one."""
        kv_pages = self.batch_exists(keys, extra_info)
        longest = {_KV: kv_pages} if kv_pages else {}
        lengths = set(range(1, kv_pages + 1))
        for transfer in pool_transfers or ():
            present = self._present(self._pool(transfer.name), keys[:kv_pages], extra_info)
            if own_lengths := _resumable_lengths(transfer, present):
                longest[transfer.name] = own_lengths[-1]
            lengths.intersection_update(own_lengths)
        return hicache_storage.PoolTransferResult(max(lengths, default=0), longest, sorted(lengths))

    # Pages by their slots in a host pool.

    def batch_get_v1(
        self, keys: list[str], host_indices: torch.Tensor, extra_info: Any = None
    ) -> list[bool]:
        return self._read(_KV, keys, host_indices)

    def batch_set_v1(
        self, keys: list[str], host_indices: torch.Tensor, extra_info: Any = None
    ) -> list[bool]:
        return self._write(_KV, keys, host_indices, extra_info)

    def batch_get_v2(
        self, transfers: Sequence[Any], extra_info: Any = None
    ) -> dict[str, list[bool]]:
        results: dict[str, list[bool]] = {each.name: [] for each in transfers}
        for each in transfers:  # A pool may have several.
            results[each.name] += self._read(each.name, each.keys or [], each.host_indices)
        return results

    def batch_set_v2(
        self, transfers: Sequence[Any], extra_info: Any = None
    ) -> dict[str, list[bool]]:
        results: dict[str, list[bool]] = {each.name: [] for each in transfers}
        for each in transfers:
            keys = each.keys or []
            results[each.name] += self._write(each.name, keys, each.host_indices, extra_info)
        return results

    # Pages as tensors.

    def get(
        self, key: str, target_location: torch.Tensor | None = None, target_sizes: object = None
    ) -> torch.Tensor | None:
        return self.batch_get([key], None if target_location is None else [target_location])[0]

    def batch_get(
        self,
        keys: list[str],
        target_locations: Sequence[torch.Tensor] | None = None,
        target_sizes: object = None,
    ) -> list[torch.Tensor | None]:
        if target_locations is None:
            host_pool = self._pool(_KV).pages.pool
            target_locations = [host_pool.get_dummy_flat_data_page() for _ in keys]
        kv = self._kv()
        buffers = [target.contiguous() for target in target_locations]
        hits = self._client.read(kv.namespace, keys, [kv.pages.cut(bytes_of(b)) for b in buffers])
        for target, buffer, hit in zip(target_locations, buffers, hits, strict=True):
            if hit and buffer is not target:
                target.copy_(buffer)
        return [target if hit else None for target, hit in zip(target_locations, hits, strict=True)]

    def set(
        self,
        key: str,
        value: torch.Tensor | None = None,
        target_location: object = None,
        target_sizes: object = None,
    ) -> bool:
        return self.batch_set([key], None if value is None else [value])

    def batch_set(
        self,
        keys: list[str],
        values: Sequence[torch.Tensor] | None = None,
        target_locations: object = None,
        target_sizes: object = None,
    ) -> bool:
        if values is None:
            raise InvalidArgumentError("kvkeep takes pages as `values`, and not by their addresses")
        kv = self._kv()
        pages = [kv.pages.cut(bytes_of(value)) for value in values]
        return all(self._client.write(kv.namespace, keys, pages))

    # The scheduler's thread makes the rest.

    def get_stats(self) -> Any:
        return self._metrics and self._metrics.take()

    def clear(self) -> None:
        """Erases the pages of every SGLang on this store."""
        self._client.clear()

    def close(self) -> None:
        self._client.close()

    def _namespace(self, name: str, host_pool: Any, pages: Pages) -> bytes:
        rank = ranks.rank_facts(self._config, name, host_pool)
        return namespace(model=self._model, rank=rank, pool=name, pages=pages.geometry)

    def _register(self, name: str, host_pool: Any) -> None:
        pages = pages_of(host_pool)
        self._options.check_room_for(pages.page_bytes)
        self._pools[name] = _Pool(pages, self._namespace(name, host_pool, pages))

    def _kv(self) -> _Pool[Pages]:
        return self._pools.get(_KV, self._unregistered)

    def _pool(self, name: str) -> _Pool[PoolPages]:
        if name not in self._pools:
            raise InvalidArgumentError(f"the host pool {name!r} is not registered")
        return self._pools[name]

    def _present(self, pool: _Pool[Pages], keys: list[str], extra_info: Any) -> list[bool]:
        details = (extra_info and extra_info.extra_info) or {}
        is_scheduler = details.get("request_id") == _SCHEDULER_REQUEST
        return self._client.lookup(
            pool.namespace,
            keys,
            pool.pages.values_per_page,
            prefix=_prefix_of(extra_info),
            is_scheduler=is_scheduler,
        )

    def _read(self, name: str, keys: list[str], indices: torch.Tensor | None) -> list[bool]:
        pool = self._pool(name)
        if not _has_slots(pool.pages, keys, indices):
            return [False] * len(keys)
        pages, commit = pool.pages.targets(indices)
        hits = self._client.read(pool.namespace, keys, pages)
        for page, hit in enumerate(hits):
            if hit:
                commit(page)
        return hits

    def _write(
        self, name: str, keys: list[str], indices: torch.Tensor | None, extra_info: Any
    ) -> list[bool]:
        pool = self._pool(name)
        if not _has_slots(pool.pages, keys, indices):
            return [False] * len(keys)
        prefix = _prefix_of(extra_info)
        if len(keys) == hicache_storage.STORAGE_BATCH_SIZE:  # The last batch renews all of it.
            prefix = prefix[-1:]
        return self._client.write(pool.namespace, keys, pool.pages.sources(indices), prefix)


def _check_key_scheme(config: hicache_storage.HiCacheStorageConfig) -> None:
    if config.tp_lcm_size or config.unified_suffixes or config.unified_pool_plans:
        raise UnsupportedError(
            "kvkeep does not share pages between engines of different parallelism: remove "
            "'tp_lcm_size' and --hicache-storage-key-scheme"
        )


def _has_slots(pages: PoolPages, keys: list[str], indices: torch.Tensor | None) -> bool:
    """A side pool that could not allocate comes with no slots, which SGLang takes as a miss."""
    return indices is not None and 0 < len(indices) == len(keys) * pages.slots_per_page


def _prefix_of(extra_info: Any) -> list[str]:
    """The keys before a call's. SGLang gives them with `hicache_storage_pass_prefix_keys`."""
    return (extra_info and extra_info.prefix_keys) or []


def _leading(present: list[bool]) -> int:
    return [*present, False].index(False)


def _resumable_lengths(transfer: Any, present: list[bool]) -> Sequence[int]:
    """The lengths of prefix, in pages and ascending, for which one pool has all that it needs."""
    policies = hicache_storage.PoolHitPolicy
    if transfer.hit_policy == policies.TRAILING_PAGES:  # A window, or one page's recurrent state.
        window = max(1, len(transfer.keys or ()))
        lengths, run = [], 0
        for length, is_present in enumerate(present, 1):
            run = run + 1 if is_present else 0
            if run >= min(window, length):
                lengths.append(length)
        return lengths
    # A pool of compressed blocks keeps each under its last page's key.
    step = max(1, transfer.block_pages) if transfer.hit_policy == policies.BLOCK_GROUPS else 1
    return range(step, _leading(present[step - 1 :: step]) * step + 1, step)
