"""A look-up, read, write or renewal of vLLM's chunks, which is polled and never waited for."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

from kvkeep.store import MAX_VALUE_BYTES, Operation, Outcome

OK = "ok"
UNAVAILABLE = "unavailable"
UNIDENTIFIED = "unidentified"  # The request has no namespace.

_NAMES = {outcome: outcome.name.lower() for outcome in Outcome}
_PATIENCE_SECONDS = 10  # For what a call waits to begin. The store bounds its own part.

_T = TypeVar("_T")


def ready(value: _T) -> Future[_T]:
    future = Future[_T]()
    future.set_result(value)
    return future


class Chunks:
    """The rows of vLLM's RAM tier, as values. A row too large for one value is cut into parts."""

    def __init__(self, rows: memoryview, chunk_bytes: int) -> None:
        self._bytes = rows.cast("B")
        self._chunk_bytes = chunk_bytes
        self.parts = -(-chunk_bytes // MAX_VALUE_BYTES)

    def keys(self, keys: Sequence[bytes]) -> list[bytes]:
        suffixes = [part.to_bytes(2) for part in range(self.parts)]
        return [key + suffix for key in keys for suffix in suffixes]

    def buffers(self, rows: Sequence[int]) -> list[memoryview]:
        size, parts = self._chunk_bytes, self.parts
        cuts = [(part * size // parts, (part + 1) * size // parts) for part in range(parts)]
        return [self._bytes[row * size + a : row * size + b] for row in rows for a, b in cuts]

    def release(self) -> None:
        """vLLM cannot unmap its tier while there is a view of it."""
        self._bytes.release()


class Call:
    """It begins once its namespace and token are known, and the call `after` is done."""

    def __init__(
        self,
        keys: Sequence[bytes],
        parts: int,
        begin: Callable[..., Operation],
        namespace: Future[bytes | None],
        token: Future[str | None],
        after: "Call | None" = None,
    ) -> None:
        self.keys = keys
        self._parts = parts
        self._begin, self._namespace, self._token = begin, namespace, token
        self._after = after
        self._operation: Operation | None = None
        self._deadline = time.monotonic() + _PATIENCE_SECONDS
        self._outcomes: list[str] | None = None
        self.poll()

    def poll(self) -> list[str] | None:
        """Once it is done, the name of each chunk's outcome."""
        if self._outcomes is None and self._operation is None:
            self._try_to_begin()
        if self._outcomes is None and self._operation and self._operation.done():
            self._outcomes = self._by_chunk(self._operation.result())
        return self._outcomes

    @property
    def seconds(self) -> float | None:
        return self._operation.seconds if self._operation else None

    def _try_to_begin(self) -> None:
        is_next = self._after is None or self._after.poll() is not None
        if not (is_next and self._namespace.done() and self._token.done()):
            if time.monotonic() > self._deadline:
                self._outcomes = [UNAVAILABLE] * len(self.keys)
        elif self._namespace.exception() or self._namespace.result() is None:
            self._outcomes = [UNIDENTIFIED] * len(self.keys)
        elif self._token.exception():
            self._outcomes = [UNAVAILABLE] * len(self.keys)
        else:
            self._operation = self._begin(
                namespace=self._namespace.result(), token=self._token.result()
            )

    def _by_chunk(self, outcomes: list[Outcome]) -> list[str]:
        names = [OK] * len(self.keys)
        for index, outcome in enumerate(outcomes):
            if outcome is not Outcome.OK:
                names[index // self._parts] = _NAMES[outcome]
        return names
