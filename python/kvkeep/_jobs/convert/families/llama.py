"""Llama, and Qwen2 and Qwen3, which differ from it only in details of attention."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

from kvkeep._jobs.convert.architecture import Architecture, Metadata
from kvkeep._jobs.convert.attention import Attention
from kvkeep._jobs.convert.feed_forward import dense
from kvkeep._jobs.convert.rope import Rope
from kvkeep._jobs.convert.settings import Settings
from kvkeep._jobs.convert.tensors import Module, TensorSpec


class Llama(Architecture):
    MODEL_CLASSES: ClassVar[tuple[str, ...]] = ("LlamaForCausalLM",)
    DEFAULTS: ClassVar[Mapping[str, object]] = {
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "max_position_embeddings": 2048,
        "num_attention_heads": 32,
        "num_hidden_layers": 32,
        "rms_norm_eps": 1e-6,
        "vocab_size": 32000,
    }
    name = "llama"

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        if any(kind != "full_attention" for kind in config.get("layer_types", list, [])):
            raise config.unsupported("layer_types")
        self._inner = config.positive("intermediate_size", int)
        self._attention = Attention.read(config, own_head_dim=self.name != "qwen2")
        self.rope = Rope.read(config, self._attention.head_dim)
        self._is_llama = self.name == "llama"
        self._attention_bias = self._is_llama and config.get("attention_bias", bool, False)
        self._mlp_bias = self._is_llama and config.get("mlp_bias", bool, False)
        if self.name == "qwen3":
            config.require("attention_bias", False)

    def _feed_forward_length(self) -> int:
        return self._inner

    def _metadata(self) -> Metadata:
        return self._attention.metadata()

    def _layer(self, layer: Module, index: int) -> Iterator[TensorSpec]:
        """The order is part of a file's digest, and so of every stored block's key."""
        attention, input_bias = (
            layer.child("self_attn"),
            self._attention_bias or self.name == "qwen2",
        )
        yield layer.norm("input_layernorm", "attn_norm", self.hidden)
        yield from self._attention.inputs(attention, bias=input_bias, interleave=self._is_llama)
        yield from self._attention.output(attention, bias=self._attention_bias)
        yield layer.norm("post_attention_layernorm", "ffn_norm", self.hidden)
        yield from dense(layer.child("mlp"), self.hidden, self._inner, bias=self._mlp_bias)
        if self.name == "qwen3":
            yield from self._attention.head_norms(attention)


class Qwen2(Llama):
    MODEL_CLASSES = ("Qwen2ForCausalLM",)
    DEFAULTS: ClassVar[Mapping[str, object]] = {
        **Llama.DEFAULTS,
        "intermediate_size": 22016,
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "vocab_size": 151936,
    }
    name = "qwen2"


class Qwen3(Llama):
    MODEL_CLASSES = ("Qwen3ForCausalLM",)
    DEFAULTS: ClassVar[Mapping[str, object]] = {**Qwen2.DEFAULTS, "head_dim": 128}
    name = "qwen3"
