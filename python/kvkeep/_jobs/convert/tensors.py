"""Says how each tensor of a GGUF file is made from a checkpoint's. Nothing here reads weights."""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

# Outermost first, as in PyTorch. GGUF lists dimensions the other way round.
Shape = tuple[int, ...]
Change = Callable[[NDArray[np.float32]], NDArray[np.float32]]


@dataclass(frozen=True)
class Part:
    """Consecutive rows of a checkpoint's tensor, as wide as those of the tensor that they make."""

    name: str
    stored_shape: Shape
    rows: range | None = None  # None for all.
    scale: float = 1.0
    transposed: bool = False  # The tensor is a stack of matrices, whose columns are the rows.
    parity: int | None = None  # Takes only the even rows, or the odd ones.


@dataclass(frozen=True)
class TensorSpec:
    """A row is a run along the last axis, or one element of a vector or a bias."""

    gguf_name: str
    shape: Shape
    parts: tuple[Part, ...]  # End to end. With none, the tensor is all zeros.
    # As vectors are. ggml multiplies by matrices of any type, but its other operations take F32.
    always_f32: bool = False
    change: Change | None = None  # Element by element.
    # transformers rotates dimension i of a head with i + head_dim / 2. Some of llama.cpp's graphs
    # rotate neighbours, so the rows of each query and key head, of this size, are interleaved.
    interleaved_head_dim: int = 0
    is_mxfp4: bool = False  # In the checkpoint, and so it stays. The parts are blocks and scales.


@dataclass(frozen=True)
class Module:
    """A module of the model in transformers, and the place of its tensors in GGUF."""

    stored: Container[str]  # The names of the checkpoint's tensors.
    prefix: str = ""
    gguf_prefix: str = ""

    def child(self, name: str, gguf_prefix: str = "") -> "Module":
        return Module(self.stored, f"{self.prefix}{name}.", self.gguf_prefix + gguf_prefix)

    def has(self, name: str) -> bool:
        return self.prefix + name in self.stored

    def spelling(self, *names: str) -> str:
        """That one of a tensor's names which the checkpoint uses, or else the first."""
        return next(filter(self.has, names), names[0])

    def part(self, name: str, shape: Shape, rows: range | None = None, scale: float = 1) -> Part:
        return Part(self.prefix + name, shape, rows, scale)

    def joined(self, gguf_name: str, shape: Shape, *parts: Part) -> TensorSpec:
        return TensorSpec(self.gguf_prefix + gguf_name, shape, parts)

    def tensor(self, name: str, gguf_name: str, shape: Shape, scale: float = 1) -> TensorSpec:
        return self.joined(gguf_name, shape, self.part(name, shape, scale=scale))

    def f32(
        self,
        name: str,
        gguf_name: str,
        stored_shape: Shape,
        shape: Shape | None = None,
        change: Change | None = None,
    ) -> TensorSpec:
        spec = self.joined(gguf_name, shape or stored_shape, self.part(name, stored_shape))
        return replace(spec, always_f32=True, change=change)

    def norm(self, name: str, gguf_name: str, width: int) -> TensorSpec:
        return self.tensor(f"{name}.weight", f"{gguf_name}.weight", (width,))

    def convolution(self, name: str, gguf_name: str, channels: int, width: int) -> TensorSpec:
        """A depthwise one, without its bias."""
        shape = (channels, width)
        return self.f32(f"{name}.weight", f"{gguf_name}.weight", (channels, 1, width), shape)

    def linear(
        self, name: str, gguf_name: str, shape: Shape, *, bias: bool = False, scale: float = 1
    ) -> Iterator[TensorSpec]:
        """`shape` is (outputs, inputs), and `scale` multiplies the outputs."""
        yield self.tensor(f"{name}.weight", f"{gguf_name}.weight", shape, scale)
        if bias:
            yield self.tensor(f"{name}.bias", f"{gguf_name}.bias", shape[:1], scale)
