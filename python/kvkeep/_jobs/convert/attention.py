"""Attention's shape and tensors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from kvkeep._jobs.convert.architecture import Metadata
from kvkeep._jobs.convert.settings import Settings
from kvkeep._jobs.convert.tensors import Module, TensorSpec


@dataclass(frozen=True)
class Attention:
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int

    @classmethod
    def read(
        cls, config: Settings, *, own_head_dim: bool = True, head_dim_field: str = "head_dim"
    ) -> Self:
        """Without `own_head_dim`, llama.cpp's graph needs heads that add up to the hidden size."""
        hidden = config.positive("hidden_size", int)
        heads = config.positive("num_attention_heads", int)
        kv_heads = config.positive("num_key_value_heads", int, heads)
        head_dim = config.positive(head_dim_field, int, hidden // heads)
        if heads % kv_heads:
            raise config.unsupported("num_key_value_heads")
        if not own_head_dim and head_dim * heads != hidden:
            field = config.spelling(head_dim_field, "num_attention_heads")
            raise config.unsupported(field, "the heads must add up to `hidden_size`")
        return cls(hidden, heads, kv_heads, head_dim)

    def metadata(self, attends: Sequence[bool] | None = None) -> Metadata:
        """`attends` has a value for each layer. llama.cpp knows the others by their 0 KV heads."""
        by_layer = [self.kv_heads * each for each in attends or []]
        return {
            "attention.head_count": self.heads,
            "attention.head_count_kv": by_layer if 0 in by_layer else self.kv_heads,
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
        }

    def inputs(
        self,
        module: Module,
        *,
        bias: bool = False,
        interleave: bool = False,
        gated: bool = False,
        scales: tuple[float, float, float] = (1, 1, 1),
    ) -> Iterator[TensorSpec]:
        """The projections to queries, keys and values. If `gated`, a gate follows each query."""
        heads = (self.heads * (2 if gated else 1), self.kv_heads, self.kv_heads)
        for letter, count, scale in zip("qkv", heads, scales, strict=True):
            shape = (count * self.head_dim, self.hidden)
            rotated = self.head_dim if interleave and letter != "v" else 0
            specs = module.linear(f"{letter}_proj", f"attn_{letter}", shape, bias=bias, scale=scale)
            yield from (replace(spec, interleaved_head_dim=rotated) for spec in specs)

    def output(
        self, module: Module, name: str = "o_proj", *, bias: bool = False, scale: float = 1
    ) -> Iterator[TensorSpec]:
        shape = (self.hidden, self.heads * self.head_dim)
        return module.linear(name, "attn_output", shape, bias=bias, scale=scale)

    def head_norms(self, module: Module, suffix: str = "norm") -> Iterator[TensorSpec]:
        for letter in "qk":
            yield module.norm(f"{letter}_{suffix}", f"attn_{letter}_norm", self.head_dim)
