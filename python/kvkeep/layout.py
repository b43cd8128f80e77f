"""How a model's keys and values fall into blocks, and how many bytes those take."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from kvkeep import _native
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
    """A model's layers, in blocks of 16, 32, 64, 128 or 256 tokens. Immutable."""

    def __init__(self, layers: Iterable[Layer], block_size: int = 16) -> None:
        self._layers = tuple(layers)
        self._block_size = block_size
        self._native = _native.make_layout([vars(layer) for layer in self._layers], block_size)

    @classmethod
    def from_model(cls, model: Model, kv_cache_dtype: str = "f16", block_size: int = 16) -> Self:
        """Of a well-known name, a config.json or its folder, or that file's content."""
        shapes = model_spec(model).layers()
        return cls([Layer(**shape, kv_cache_dtype=kv_cache_dtype) for shape in shapes], block_size)

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self._layers

    @property
    def block_size(self) -> int:
        return self._block_size

    @property
    def bytes_per_token(self) -> int:
        """Over all layers, with no rounding to blocks."""
        return self._native.bytes_per_token()

    def peak_bytes(self, tokens: int, step_tokens: int = 512) -> int:
        """The most that one sequence holds on its way to `tokens`, at `step_tokens` a step."""
        return self._native.peak_bytes(tokens, step_tokens)

    def longest_sequence(self, kv_cache_bytes: int | str, step_tokens: int = 512) -> int:
        """The most tokens whose `peak_bytes` is within that size."""
        return self._native.longest_sequence(kv_cache_bytes, step_tokens)
