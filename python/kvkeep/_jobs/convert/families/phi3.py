"""Phi-3, Phi-3.5, Phi-4 and Phi-4-mini: Llama with fused projections, and perhaps LongRoPE."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

from kvkeep._jobs.convert.architecture import Architecture, Metadata
from kvkeep._jobs.convert.attention import Attention
from kvkeep._jobs.convert.rope import Rope
from kvkeep._jobs.convert.settings import Settings
from kvkeep._jobs.convert.tensors import Module, TensorSpec


class Phi3(Architecture):
    MODEL_CLASSES = ("Phi3ForCausalLM",)
    DEFAULTS: ClassVar[Mapping[str, object]] = {
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        "num_attention_heads": 32,
        "num_hidden_layers": 32,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "vocab_size": 32064,
    }
    name = "phi3"

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self._inner = config.positive("intermediate_size", int)
        self._attention = Attention.read(config, own_head_dim=False)
        rope = Rope.read(config, self._attention.head_dim, may_be_partial=True)
        self.rope = self._end_context_at_window(rope)

    def _feed_forward_length(self) -> int:
        return self._inner

    def _metadata(self) -> Metadata:
        return self._attention.metadata()

    def _layer(self, layer: Module, index: int) -> Iterator[TensorSpec]:
        hidden, inner, attention = self.hidden, self._inner, self._attention
        fused = hidden + 2 * attention.kv_heads * attention.head_dim
        yield layer.norm("input_layernorm", "attn_norm", hidden)
        yield from layer.linear("self_attn.qkv_proj", "attn_qkv", (fused, hidden))
        yield from attention.output(layer.child("self_attn"))
        yield layer.norm("post_attention_layernorm", "ffn_norm", hidden)
        yield from layer.linear("mlp.gate_up_proj", "ffn_up", (2 * inner, hidden))
        yield from layer.linear("mlp.down_proj", "ffn_down", (hidden, inner))
