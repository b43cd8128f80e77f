"""Finds the constants with which a model's KV is best quantised.

See docs/internals/quantised-kv.md.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from kvkeep import _native
from kvkeep.layout import Layout
from kvkeep.step import Tensor

# What `kvkeep serve` calibrates on: a little each of prose, chat, code and other languages.
CALIBRATION_TEXT = _native.CALIBRATION_TEXT


@dataclass(frozen=True)
class Rope:
    """How RoPE turns a layer's keys. A wrong description costs precision, and nothing else."""

    frequencies: tuple[float, ...] = ()  # Radians a position, for each pair of channels.
    first_channel: int = 0
    interleaved: bool = False  # A pair is two neighbours, rather than one channel from each half.


class Calibration:
    """Takes one `Rope` for each layer, and then what each computes on a few hundred tokens."""

    def __init__(self, layout: Layout, ropes: Iterable[Rope]) -> None:
        self._native = _native.start_calibration(layout._native, [vars(rope) for rope in ropes])

    def add(
        self,
        layer: int,
        queries: Tensor,
        keys: Tensor,
        values: Tensor | None = None,
        first_position: int = 0,
    ) -> None:
        """Rows of one sequence, on the CPU, as `append` and `attend` would take them."""
        self._native.add(locals())

    def finish(self) -> bytes:
        """For a PagedCache's `kv_constants`."""
        return self._native.finish()
