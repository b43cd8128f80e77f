"""Feed-forward networks, dense or of experts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

from kvkeep._jobs.convert.architecture import Metadata
from kvkeep._jobs.convert.settings import Settings
from kvkeep._jobs.convert.tensors import Module, Shape, TensorSpec

# A network's matrices: GGUF's word for each, and the checkpoint's module.
Names = Mapping[str, str]
GATED: Names = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
UNGATED: Names = {"up": "up_proj", "down": "down_proj"}

SHARED = "_shexp"  # Ends the GGUF names of the expert that every token passes through.
_MAX_EXPERTS = 512  # llama.cpp's limit.


def _shape(role: str, hidden: int, inner: int) -> Shape:
    return (hidden, inner) if role == "down" else (inner, hidden)


def dense(
    module: Module,
    hidden: int,
    inner: int,
    names: Names = GATED,
    *,
    suffix: str = "",
    bias: bool = False,
    scales: Mapping[str, float] | None = None,
) -> Iterator[TensorSpec]:
    for role, name in names.items():
        shape, scale = _shape(role, hidden, inner), (scales or {}).get(role, 1)
        yield from module.linear(name, f"ffn_{role}{suffix}", shape, bias=bias, scale=scale)


def split_gate_and_up(
    module: Module, name: str, shape: Shape, suffix: str = ""
) -> Iterator[TensorSpec]:
    """Two tensors of `shape`, from one in which each gate matrix is followed by its up matrix."""
    *experts, inner, hidden = shape
    stored_shape = (*experts, 2 * inner, hidden)
    for half, role in enumerate(("gate", "up")):
        starts = range(half * inner, (experts[0] if experts else 1) * 2 * inner, 2 * inner)
        parts = (module.part(name, stored_shape, range(at, at + inner)) for at in starts)
        yield module.joined(f"ffn_{role}{suffix}.weight", shape, *parts)


@dataclass(frozen=True)
class Experts:
    count: int
    used: int  # By each token.
    inner: int

    @classmethod
    def read(cls, config: Settings, count_field: str, inner_field: str) -> Self:
        count = config.positive(count_field, int)
        used = config.positive("num_experts_per_tok", int)
        if count > _MAX_EXPERTS:
            raise config.unsupported(count_field, f"a GGUF holds {_MAX_EXPERTS} experts")
        if used > count:
            raise config.unsupported("num_experts_per_tok", f"`{count_field}` is {count}")
        return cls(count, used, config.positive(inner_field, int))

    def metadata(self) -> Metadata:
        return {
            "expert_count": self.count,
            "expert_used_count": self.used,
            "expert_feed_forward_length": self.inner,
        }

    def router(self, module: Module, name: str, hidden: int) -> TensorSpec:
        """In F32, because a rounded score can choose another expert."""
        return module.f32(name, "ffn_gate_inp.weight", (self.count, hidden))

    def tensors(
        self, module: Module, hidden: int, names: Names = GATED, *, scale: float = 1
    ) -> Iterator[TensorSpec]:
        """Checkpoints have the experts one by one, or stacked as transformers 5 holds them in
        memory. `scale` multiplies their outputs."""
        if module.has("experts.down_proj"):
            inputs = "experts.gate_up_proj" if "gate" in names else "experts.up_proj"
            yield from self.stacked(module, hidden, inputs, "experts.down_proj", names, scale=scale)
            return
        for role, name in names.items():
            shape, factor = _shape(role, hidden, self.inner), scale if role == "down" else 1
            parts = (
                module.part(f"experts.{index}.{name}.weight", shape, scale=factor)
                for index in range(self.count)
            )
            yield module.joined(f"ffn_{role}_exps.weight", (self.count, *shape), *parts)

    def stacked(
        self,
        module: Module,
        hidden: int,
        inputs: str,
        outputs: str,
        names: Names = GATED,
        *,
        scale: float = 1,
    ) -> Iterator[TensorSpec]:
        shape = (self.count, self.inner, hidden)
        if "gate" in names:
            yield from split_gate_and_up(module, inputs, shape, "_exps")
        else:
            yield module.tensor(inputs, "ffn_up_exps.weight", shape)
        shape = (self.count, hidden, self.inner)
        yield module.tensor(outputs, "ffn_down_exps.weight", shape, scale)
