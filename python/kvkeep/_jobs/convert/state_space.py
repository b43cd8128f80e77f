"""The shapes and tensors of Mamba's and Mamba-2's mixers, which several families have."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kvkeep._jobs.convert.architecture import Metadata
from kvkeep._jobs.convert.settings import Settings
from kvkeep._jobs.convert.tensors import Module, TensorSpec

# transformers 5 writes infinity as an object, which is valid JSON.
_INFINITY = ({"__float__": "Infinity"}, "Infinity", "inf")
_NO_REAL_LIMIT = 1e30


class Fields(NamedTuple):
    """A family's names in config.json for a mixer's settings."""

    state: str
    conv_kernel: str
    conv_bias: str
    projection_bias: str
    groups: str  # Mamba-2's.


# The names that most hybrids use.
MAMBA_FIELDS = Fields(
    "mamba_d_state", "mamba_d_conv", "mamba_conv_bias", "mamba_proj_bias", "mamba_n_groups"
)


def decay_rates(logarithms: NDArray[np.float32]) -> NDArray[np.float32]:
    """Checkpoints hold log(-A), and GGUF holds A."""
    return -np.exp(logarithms)


def conv_kernel(config: Settings, field: str) -> int:
    width = config.positive(field, int)
    if width < 2:
        raise config.unsupported(field, "a convolution must span at least 2 tokens")
    return width


def doubled_hidden(config: Settings, expand_field: str) -> int:
    """The mixer's inner size, in the graphs that take it for twice the hidden size."""
    if config.get(expand_field, float) != 2:
        raise config.unsupported(expand_field, "llama.cpp takes only 2 for this family")
    return 2 * config.positive("hidden_size", int)


@dataclass(frozen=True)
class _Mixer:
    hidden: int
    inner: int
    state: int
    conv_width: int
    conv_bias: bool

    @staticmethod
    def _read(config: Settings, fields: Fields, inner: int) -> tuple[int, int, int, int, bool]:
        config.require(fields.projection_bias, False)
        return (
            config.positive("hidden_size", int),
            inner,
            config.positive(fields.state, int),
            conv_kernel(config, fields.conv_kernel),
            config.get(fields.conv_bias, bool),
        )

    def _sizes(self) -> Metadata:
        return {
            "ssm.conv_kernel": self.conv_width,
            "ssm.inner_size": self.inner,
            "ssm.state_size": self.state,
        }

    def _convolution(self, module: Module, channels: int) -> Iterator[TensorSpec]:
        yield module.convolution("conv1d", "ssm_conv1d", channels, self.conv_width)
        # llama.cpp always adds a bias, so one of zeros stands for none.
        bias = [module.part("conv1d.bias", (channels,))] if self.conv_bias else []
        yield module.joined("ssm_conv1d.bias", (channels,), *bias)


@dataclass(frozen=True)
class MambaMixer(_Mixer):
    time_step_rank: int

    @classmethod
    def read(cls, config: Settings, fields: Fields, inner: int, rank_field: str) -> Self:
        if config.fields.get(rank_field) == "auto":
            rank = math.ceil(config.positive("hidden_size", int) / 16)
        else:
            rank = config.positive(rank_field, int)
        return cls(*cls._read(config, fields, inner), rank)

    def metadata(self) -> Metadata:
        return self._sizes() | {"ssm.time_step_rank": self.time_step_rank}

    def tensors(self, module: Module) -> Iterator[TensorSpec]:
        inner, rank = self.inner, self.time_step_rank
        yield from module.linear("in_proj", "ssm_in", (2 * inner, self.hidden))
        yield from self._convolution(module, inner)
        yield from module.linear("x_proj", "ssm_x", (rank + 2 * self.state, inner))
        yield from module.linear("dt_proj", "ssm_dt", (inner, rank), bias=True)
        yield module.f32("A_log", "ssm_a", (inner, self.state), change=decay_rates)
        yield module.f32("D", "ssm_d", (inner,))
        yield from module.linear("out_proj", "ssm_out", (self.hidden, inner))


@dataclass(frozen=True)
class Mamba2Mixer(_Mixer):
    heads: int
    groups: int

    @classmethod
    def read(
        cls, config: Settings, fields: Fields, inner: int, heads_field: str, head_dim_field: str
    ) -> Self:
        heads, groups = config.positive(heads_field, int), config.positive(fields.groups, int)
        mixer = cls(*cls._read(config, fields, inner), heads, groups)
        divides = f"it must divide the mixer's {inner} channels"
        if inner % heads:
            raise config.unsupported(heads_field, divides)
        if config.fields.get(head_dim_field) not in ("auto", inner // heads):
            raise config.unsupported(head_dim_field, f"{heads} heads share {inner} channels")
        if heads % groups:
            raise config.unsupported(fields.groups, f"it must divide the {heads} heads")
        if inner % mixer.state:  # llama.cpp asserts it.
            raise config.unsupported(fields.state, divides)
        _require_free_time_step(config, config.spelling("mamba_dt_limit", "time_step_limit"))
        return mixer

    def metadata(self) -> Metadata:
        # llama.cpp keeps the number of heads under the key of Mamba's rank.
        return self._sizes() | {"ssm.time_step_rank": self.heads, "ssm.group_count": self.groups}

    def tensors(
        self,
        module: Module,
        *,
        norm: bool = True,
        input_scales: Sequence[float] = (1,) * 5,
        output_scale: float = 1,
    ) -> Iterator[TensorSpec]:
        """`input_scales` multiply the sections of the input projection: z, x, B, C and dt."""
        inner, heads, grouped = self.inner, self.heads, self.groups * self.state
        sizes = (inner, inner, grouped, grouped, heads)
        shape = (sum(sizes), self.hidden)
        sections = (
            module.part("in_proj.weight", shape, range(end - size, end), scale)
            for size, end, scale in zip(sizes, accumulate(sizes), input_scales, strict=True)
        )
        yield module.joined("ssm_in.weight", shape, *sections)
        yield from self._convolution(module, inner + 2 * grouped)
        yield module.f32("dt_bias", "ssm_dt.bias", (heads,))
        yield module.f32("A_log", "ssm_a", (heads,), (heads, 1), decay_rates)
        yield module.f32("D", "ssm_d", (heads,), (heads, 1))
        if norm:  # Each group is normalised by itself.
            by_group = (self.groups, inner // self.groups)
            yield module.f32("norm.weight", "ssm_norm.weight", (inner,), by_group)
        yield from module.linear("out_proj", "ssm_out", (self.hidden, inner), scale=output_scale)


def _require_free_time_step(config: Settings, field: str) -> None:
    """`time_step_min` and `time_step_max` are no limits: they only initialise training."""
    match config.get(field, list, [0, math.inf]):
        case [0, high] if high in _INFINITY:
            return
        case [0, int(high) | float(high)] if high >= _NO_REAL_LIMIT:
            return
    raise config.unsupported(field, "llama.cpp does not clamp the time step")
