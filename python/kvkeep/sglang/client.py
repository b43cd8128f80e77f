"""Whole pages in and out of a Store, by SGLang's keys. Safe from any thread."""

import logging
import threading
import time
from collections.abc import Sequence

from kvkeep.errors import KvkeepError
from kvkeep.sglang import updates
from kvkeep.sglang.metrics import Metrics
from kvkeep.sglang.pages import Values
from kvkeep.store import Operation, Outcome, Store

_log = logging.getLogger("kvkeep")

OWNER = "sglang"  # Not "default", or SGLang's clear would erase the other engines' KV too.

_SCHEDULER_SECONDS = 0.02  # The longest that the scheduler's thread waits for the store.
_POLL_SECONDS = 0.0002
_RETRY_SECONDS = 1
_MAX_RENEWED_VALUES = 1 << 16  # Of a prefix.


class PageClient:
    """A page is present, read or written only if every one of its values is."""

    def __init__(self, store: Store, metrics: Metrics | None) -> None:
        self._store = store
        self._metrics = metrics
        self._closed = threading.Event()
        self._erasing = threading.Lock()
        self._clears = 0  # Only the scheduler's thread changes this.
        self._clears_done = 0
        self._eraser: threading.Thread | None = None

    def lookup(
        self,
        namespace: bytes,
        keys: Sequence[str],
        values_per_page: int,
        *,
        prefix: Sequence[str],
        is_scheduler: bool,
    ) -> list[bool]:
        """`prefix` is the pages before these. By its last, the store knows the conversation."""
        if not keys or not self._is_usable():
            return [False] * len(keys)
        parent = _value_keys(prefix[-1:], values_per_page)[-1:]
        operation = self._store.lookup(
            parent + _value_keys(keys, values_per_page), owner=OWNER, namespace=namespace
        )
        if is_scheduler:
            _end_within(operation, _SCHEDULER_SECONDS)
        return self._whole_pages("lookup", operation.result()[len(parent) :], values_per_page)

    def read(self, namespace: bytes, keys: Sequence[str], pages: list[Values]) -> list[bool]:
        return self._move("read", namespace, keys, pages)

    def write(
        self, namespace: bytes, keys: Sequence[str], pages: list[Values], prefix: Sequence[str] = ()
    ) -> list[bool]:
        """The store first hears that they follow `prefix`, so that it judges them as its end."""
        if self._clears_done != self._clears:  # The erasure would take these pages too.
            self._erase()
        if prefix and keys and self._is_usable():
            values_per_page = len(pages[0])
            chain = [*prefix[-max(1, _MAX_RENEWED_VALUES // values_per_page) :], *keys]
            values = _value_keys(chain, values_per_page)
            self._store.renew(values, owner=OWNER, namespace=namespace).result()
        return self._move("write", namespace, keys, pages)

    def clear(self) -> None:
        """Every page misses from now until the store has erased them, however long that takes."""
        self._clears += 1
        self._eraser = threading.Thread(target=self._erase_until_done, daemon=True)
        self._eraser.start()
        self._eraser.join(_SCHEDULER_SECONDS)

    def close(self) -> None:
        self._closed.set()
        if self._eraser:
            self._eraser.join()
        self._store.close()

    def _is_usable(self) -> bool:
        return self._clears_done == self._clears and not updates.weights_changed.is_set()

    def _move(
        self, kind: str, namespace: bytes, keys: Sequence[str], pages: list[Values]
    ) -> list[bool]:
        if not keys or not self._is_usable():
            return [False] * len(keys)
        values_per_page = len(pages[0])
        operation = (self._store.read if kind == "read" else self._store.write)(
            _value_keys(keys, values_per_page),
            [value for page in pages for value in page],
            owner=OWNER,
            namespace=namespace,
        )
        moved = self._whole_pages(kind, operation.result(), values_per_page)
        if self._metrics:
            moved_bytes = sum(moved) * sum(map(len, pages[0]))
            self._metrics.add_batch(kind, sum(moved), moved_bytes, operation.seconds)
        return moved

    def _whole_pages(self, kind: str, outcomes: list[Outcome], values_per_page: int) -> list[bool]:
        if self._metrics:
            self._metrics.count(kind, outcomes)
        starts = range(0, len(outcomes), values_per_page)
        return [all(outcomes[start : start + values_per_page]) for start in starts]

    def _erase(self) -> KvkeepError | None:
        with self._erasing:
            if (clears := self._clears) != self._clears_done:
                try:
                    self._store.erase(OWNER)
                except KvkeepError as error:
                    return error
                self._clears_done = clears
        return None

    def _erase_until_done(self) -> None:
        if error := self._erase():
            _log.warning("SGLang's pages are not erased yet; kvkeep keeps trying: %s", error)
        while error and not self._closed.wait(_RETRY_SECONDS):
            error = self._erase()
        if error and self._clears_done != self._clears:
            _log.error("SGLang's pages were never erased: %s", error)


def _value_keys(keys: Sequence[str], values_per_page: int) -> list[str]:
    return [f"{key}/{value}" for key in keys for value in range(values_per_page)]


def _end_within(operation: Operation, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not operation.done() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    operation.cancel()
