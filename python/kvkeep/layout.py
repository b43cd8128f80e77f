"""How a model's keys, values and recurrent state fall into blocks, and the bytes those take."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from kvkeep import _native
from kvkeep.errors import InvalidArgumentError
from kvkeep.sizing import Model, model_spec


@dataclass(frozen=True, kw_only=True)
class Layer:
    """One attention layer that stores keys and values."""

    kv_heads: int
    key_dim: int
    value_dim: int | None = None  # By default, `key_dim`.
    value_in_key: bool = False  # MLA: only keys are stored; a value is their first `value_dim`.
    sliding_window: int | None = None  # Tokens that a query sees, itself included.
    chunk_size: int | None = None  # A query sees only its own chunk.
    kv_cache_dtype: str = "f16"  # Or fp8, int8, int4, or a key/value pair such as int8/int4.


class Layout:
    """A model's layers, in blocks of 16, 32, 64, 128 or 256 tokens. Immutable.

    `state_bytes` has the size of one sequence's state in each recurrent layer. A model may have
    either kind of layer, or both, and each kind is numbered from 0.
    """

    def __init__(
        self,
        layers: Iterable[Layer] = (),
        block_size: int = 16,
        *,
        state_bytes: Iterable[int | str] = (),
    ) -> None:
        if isinstance(state_bytes, str) or not isinstance(state_bytes, Iterable):
            raise InvalidArgumentError("state_bytes must have a size for each recurrent layer")
        self._layers = tuple(layers)
        self._block_size = block_size
        shapes = [vars(layer) for layer in self._layers]
        self._native = _native.make_layout(shapes, block_size, tuple(state_bytes))

    @classmethod
    def from_model(cls, model: Model, kv_cache_dtype: str = "f16", block_size: int = 16) -> Self:
        """Of a well-known name, a config.json or its folder, or that file's content."""
        spec = model_spec(model)
        layers = [Layer(**shape, kv_cache_dtype=kv_cache_dtype) for shape in spec.layers()]
        return cls(layers, block_size, state_bytes=spec.state_bytes)

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self._layers

    @property
    def state_bytes(self) -> tuple[int, ...]:
        return tuple(self._native.state_bytes())

    @property
    def block_size(self) -> int:
        return self._block_size

    @property
    def bytes_per_token(self) -> int:
        """Over all attention layers, with no rounding to blocks."""
        return self._native.bytes_per_token()

    def peak_bytes(self, tokens: int, step_tokens: int = 512) -> int:
        """The most that one sequence holds on its way to `tokens`, at `step_tokens` a step.

        That includes two recurrent states: the one before a step, and the one after it.
        """
        return self._native.peak_bytes(tokens, step_tokens)

    def longest_sequence(self, kv_cache_bytes: int | str, step_tokens: int = 512) -> int:
        """The most tokens whose `peak_bytes` is within that size."""
        return self._native.longest_sequence(kv_cache_bytes, step_tokens)
