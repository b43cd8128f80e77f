"""Rotary position settings: from config.json to GGUF."""

import math
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Self

import gguf
import numpy as np
from numpy.typing import NDArray

from kvkeep._jobs.convert.settings import Settings
from kvkeep.errors import ModelError

_PARTIAL = "partial_rotary_factor"
# A GGUF file cannot carry these YaRN settings, so each must be absent or at llama.cpp's value.
_FIXED_YARN_SETTINGS = {
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
    "attention_factor": None,
    "mscale": None,
    "mscale_all_dim": None,
}


@dataclass(frozen=True)
class Rope:
    dimensions: int  # Those of a head that turn.
    theta: float
    context_length: int
    scaling: gguf.RopeScalingType | None = None
    factor: float = 1.0
    original_context_length: int | None = None
    magnitude: float | None = None  # Multiplies the dimensions that turn.
    # GGUF's tensors of what each frequency is divided by. [dimensions / 2]
    divisors: dict[str, NDArray[np.float32]] = field(default_factory=dict)

    @classmethod
    def read(
        cls,
        config: Settings,
        head_dim: int,
        *,
        may_be_partial: bool = False,
        handled: Container[str] = (),
    ) -> Self:
        """`handled` names the settings of YaRN that the caller sees to."""
        rope = rope_settings(config)
        theta = rope.positive("rope_theta", float, config.positive("rope_theta", float, 10000.0))
        length = config.positive("max_position_embeddings", int)
        if not may_be_partial:
            for settings in (config, rope):
                settings.require(_PARTIAL, 1)
        dims = _dimensions(rope if _PARTIAL in rope else config, head_dim)

        type_field = "rope_type" if "rope_type" in rope else "type"
        family = config.get("model_type", str)
        match rope.get(type_field, str, None if "factor" in rope else "default"):
            case "default":
                return cls(dims, theta, length)
            case "longrope" | "su" | "yarn" if family == "phi3":  # One thing, in this family.
                return cls._read_longrope(config, dims, theta)
            case "linear":
                factor = rope.positive("factor", float)
                return cls(dims, theta, length, gguf.RopeScalingType.LINEAR, factor)
            case "yarn":
                for name, value in _FIXED_YARN_SETTINGS.items():
                    if name not in handled:
                        rope.require(name, value)
                factor = rope.positive("factor", float)
                original = _original_length(config, rope)
                length = max(length, int(original * factor))
                return cls(dims, theta, length, gguf.RopeScalingType.YARN, factor, original)
            case "llama3" if family == "llama":
                divisors = _llama3_divisors(rope, dims, theta, _original_length(config, rope))
                return cls(dims, theta, length, divisors={"rope_freqs.weight": divisors})
            case _:
                raise rope.unsupported(type_field)

    @classmethod
    def _read_longrope(cls, config: Settings, dims: int, theta: float) -> Self:
        rope, length = rope_settings(config), config.positive("max_position_embeddings", int)
        original = _original_length(config, rope)
        if original < 2:
            raise config.unsupported("original_max_position_embeddings")
        factor = max(rope.positive("factor", float, length / original), 1)
        usual = math.sqrt(1 + math.log(factor) / math.log(original))
        divisors = {
            f"rope_factors_{kind}.weight": _listed_divisors(rope, f"{kind}_factor", dims // 2)
            for kind in ("long", "short")
        }
        magnitude = rope.positive("attention_factor", float, usual)
        return cls(dims, theta, length, None, 1, original, magnitude, divisors)

    def untruncated_yarn_divisors(self) -> list[float]:
        """YaRN slows the pairs along a ramp, whose ends llama.cpp rounds outwards to whole pairs.
        To divide its frequencies by these undoes the rounding."""
        assert self.original_context_length is not None
        turns = self.original_context_length / math.tau  # Of the first pair.
        first, last = (self.dimensions / 2 * math.log(turns / x, self.theta) for x in (32, 1))

        def speeds(begin: float, end: float) -> NDArray[np.float64]:
            ends = [max(begin, 0), min(end, self.dimensions - 1)]
            return np.interp(np.arange(self.dimensions // 2), ends, [1, 1 / self.factor])

        return list(map(float, speeds(math.floor(first), math.ceil(last)) / speeds(first, last)))

    def write(self, writer: gguf.GGUFWriter) -> None:
        writer.add_context_length(self.context_length)
        writer.add_rope_dimension_count(self.dimensions)
        writer.add_rope_freq_base(self.theta)
        if self.scaling is not None:
            writer.add_rope_scaling_type(self.scaling)
            writer.add_rope_scaling_factor(self.factor)
        if self.original_context_length is not None:
            writer.add_rope_scaling_orig_ctx_len(self.original_context_length)
        if self.magnitude is not None:
            writer.add_rope_scaling_attn_factors(self.magnitude)


def rope_settings(config: Settings) -> Settings:
    """transformers 5 renamed `rope_scaling`, and moved `rope_theta` into it. It reads only one of
    the two."""
    older = config.section("rope_scaling")
    return older if older.fields else config.section("rope_parameters")


def _listed_divisors(rope: Settings, name: str, count: int) -> NDArray[np.float32]:
    values = [Settings(rope.origin, {name: x}).positive(name, float) for x in rope.get(name, list)]
    if len(values) != count:
        raise rope.unsupported(name, f"a head has {count} pairs that turn")
    return np.asarray(values, np.float32)


def _dimensions(settings: Settings, head_dim: int) -> int:
    factor = settings.positive(_PARTIAL, float, 1.0)
    count = int(head_dim * factor)
    if count % 2 or not 0 < count <= head_dim:
        raise ModelError(
            f"RoPE turns pairs, and cannot turn {count} of a head's dimensions: `head_dim` is "
            f"{head_dim}, and `{_PARTIAL}` in {settings.origin} is {factor:g}"
        )
    return count


def _original_length(config: Settings, rope: Settings) -> int:
    """One at the top of the config wins, as in transformers."""
    name = "original_max_position_embeddings"
    length = config.positive("max_position_embeddings", int)
    return (config if name in config else rope).positive(name, int, length)


def _llama3_divisors(
    rope: Settings, head_dim: int, theta: float, original_length: int
) -> NDArray[np.float32]:
    """Pairs that turn often within the original context keep their speed, those that turn rarely
    are slowed by `factor`, and those between get a blend."""
    factor = rope.positive("factor", float)
    few_turns = rope.positive("low_freq_factor", float)
    many_turns = rope.positive("high_freq_factor", float)
    if many_turns < few_turns:
        raise ModelError(f"`high_freq_factor` in {rope.origin} is below `low_freq_factor`")
    frequencies = theta ** (-np.arange(0, head_dim, 2) / head_dim)
    turns = frequencies * original_length / math.tau
    speeds = np.interp(turns, [few_turns, many_turns], [1 / factor, 1])
    return np.asarray(1 / speeds, np.float32)
