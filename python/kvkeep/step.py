"""One forward pass over some sequences of a cache."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, Self

from kvkeep import _native


class Tensor(Protocol):
    """[row][head][dimension] of float32, float16 or bfloat16, from NumPy, PyTorch or the like.

    It is used where it lies. Rows and heads may have any strides that are not negative.
    """

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any: ...


class Part(NamedTuple):
    """One sequence's rows."""

    first_position: int
    tokens: list[int]


class Page(NamedTuple):
    """One layer's bytes in one block, in the memory of the cache's device."""

    address: int
    size_bytes: int


class Bytes(Protocol):
    """One axis of uint8, in the pool. `numpy.from_dlpack` and its like view it without a copy."""

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any: ...

    def __dlpack_device__(self) -> tuple[int, int]: ...


class State(NamedTuple):
    """One recurrent layer's state of one sequence. The two never overlap."""

    before: Bytes | None  # Before the part's first token. Read-only, and None at position 0.
    after: Bytes  # For the state after its last token. Its bytes are arbitrary: write them all.


class Step:
    """For each layer in turn, `append` and then `attend`, or `map_layer`, or `map_state` for a
    recurrent one; at the end, `commit`.

    A `with` block commits it, or aborts it on an exception. Kernels run without the GIL.
    """

    def __init__(self, native: _native.Step, sequences: object, gpu: int | None) -> None:
        self._native = native
        self._gpu = gpu
        self._sequences = sequences  # They, and their cache, last only while referred to.
        self._ended = False
        self.parts = [Part(*part) for part in native.parts()]
        self.rows = sum(len(part.tokens) for part in self.parts)  # Of each tensor, in that order.

    def append(self, layer: int, keys: Tensor, values: Tensor | None = None) -> None:
        """Stores keys, after RoPE, and values. A layer with `value_in_key` takes no values."""
        self._native.append(locals())

    def map_layer(self, layer: int) -> list[list[Page | None]]:
        """In place of `append`, for a kernel of your own: each part's pages, until the step ends.

        Page i holds `block_size` positions from `i * block_size` on, and is None if the layer no
        longer sees them. The layer now counts as appended, so you must store every row, in any
        form that `model_identity` names, and write no other position. On a GPU, call this first,
        and then launch on the step's stream, before any other call on the cache.
        """
        return [
            [Page(address, size) if size else None for address, size in pages]
            for pages in self._native.map_layer(layer)
        ]

    def map_state(self, state_layer: int) -> list[State]:
        """The same for a recurrent layer, by its index in `Layout.state_bytes`: each part's state.

        Write every `after`, in any form that `model_identity` names. The arrays are the pool's own
        memory, so once the step has ended they are another's: do not use them then.
        """
        return [State(*state) for state in self._native.map_state(state_layer, self._gpu)]

    def attend(
        self,
        layer: int,
        queries: Tensor,
        outputs: Tensor,
        *,
        scale: float | None = None,
        soft_cap: float = 0,
        max_alibi_bias: float = 0,
        sinks: Sequence[float] = (),
    ) -> None:
        """Causal attention over all that the layer sees, into `outputs`.

        Neighbouring heads share a KV head. `scale` is 1 / sqrt(key_dim) by default. With a
        `soft_cap`, a score s becomes soft_cap * tanh(s / soft_cap). `sinks` gives each head one
        more score, whose value is zero.
        """
        self._native.attend(locals())

    def commit(self) -> None:
        """Its tokens now count as computed, and full blocks can be reused and go to the tiers."""
        self._native.commit()
        self._ended = True

    def abort(self) -> None:
        """Ends the step as if it had never begun. Does nothing if it has ended."""
        self._native.abort()
        self._ended = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None and not self._ended:
                self.commit()
        finally:
            self.abort()
