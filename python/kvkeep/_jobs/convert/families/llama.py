"""Llama, and the families that differ from it only in details: Qwen2, Qwen3 and SmolLM3."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

from kvkeep._jobs.convert.architecture import Architecture, Metadata
from kvkeep._jobs.convert.attention import Attention
from kvkeep._jobs.convert.feed_forward import Experts, dense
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
    BIAS_FIELDS: ClassVar[tuple[str, ...]] = ("attention_bias", "mlp_bias")  # Those honoured.
    LAYER_TYPES: ClassVar[tuple[str, ...]] = ("full_attention",)
    name = "llama"

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        if any(kind not in self.LAYER_TYPES for kind in config.get("layer_types", list, [])):
            raise config.unsupported("layer_types")
        self._inner = config.positive("intermediate_size", int)
        self._attention = Attention.read(config, own_head_dim=self.name != "qwen2")
        self.rope = self._read_rope()
        self._attention_bias, self._mlp_bias = (
            field in self.BIAS_FIELDS and config.get(field, bool, False)
            for field in Llama.BIAS_FIELDS
        )

    def _read_rope(self) -> Rope:
        return Rope.read(self.config, self._attention.head_dim)

    def _feed_forward_length(self) -> int:
        return self._inner

    def _metadata(self) -> Metadata:
        return self._attention.metadata()

    def _layer(self, layer: Module, index: int) -> Iterator[TensorSpec]:
        """The order is part of a file's digest, and so of every stored block's key."""
        attention, interleave = layer.child("self_attn"), not self.name.startswith("qwen")
        input_bias = self._attention_bias or self.name == "qwen2"
        yield layer.norm("input_layernorm", "attn_norm", self.hidden)
        yield from self._attention.inputs(attention, bias=input_bias, interleave=interleave)
        yield from self._attention.output(attention, bias=self._attention_bias)
        yield layer.norm("post_attention_layernorm", "ffn_norm", self.hidden)
        yield from self._network(layer)

    def _network(self, layer: Module) -> Iterator[TensorSpec]:
        return dense(layer.child("mlp"), self.hidden, self._inner, bias=self._mlp_bias)


class Qwen2(Llama):
    MODEL_CLASSES = ("Qwen2ForCausalLM",)
    DEFAULTS: ClassVar[Mapping[str, object]] = {
        **Llama.DEFAULTS,
        "intermediate_size": 22016,
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "vocab_size": 151936,
    }
    BIAS_FIELDS = ()
    name = "qwen2"


class Qwen3(Llama):
    MODEL_CLASSES: ClassVar[tuple[str, ...]] = ("Qwen3ForCausalLM",)
    DEFAULTS: ClassVar[Mapping[str, object]] = {**Qwen2.DEFAULTS, "head_dim": 128}
    BIAS_FIELDS = ()
    name = "qwen3"

    def __init__(self, config: Settings) -> None:
        config.require("attention_bias", False)
        super().__init__(config)

    def _layer(self, layer: Module, index: int) -> Iterator[TensorSpec]:
        yield from super()._layer(layer, index)
        yield from self._attention.head_norms(layer.child("self_attn"))


class Qwen3Moe(Qwen3):
    MODEL_CLASSES = ("Qwen3MoeForCausalLM",)
    DEFAULTS: ClassVar[Mapping[str, object]] = {
        **Qwen2.DEFAULTS,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
    }
    name = "qwen3moe"

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        config.require("decoder_sparse_step", 1)
        config.require("mlp_only_layers", [])
        config.require("norm_topk_prob", True)
        count_field = config.spelling("num_local_experts", "num_experts")
        self._experts = Experts.read(config, count_field, "moe_intermediate_size")

    def _metadata(self) -> Metadata:
        return super()._metadata() | self._experts.metadata()

    def _network(self, layer: Module) -> Iterator[TensorSpec]:
        network = layer.child("mlp")
        yield self._experts.router(network, "gate.weight", self.hidden)
        yield from self._experts.tensors(network, self.hidden)


class SmolLm3(Llama):
    MODEL_CLASSES = ("SmolLM3ForCausalLM",)
    DEFAULTS: ClassVar[Mapping[str, object]] = {
        **Llama.DEFAULTS,
        "hidden_size": 2048,
        "max_position_embeddings": 32768,
        "num_attention_heads": 16,
        "num_hidden_layers": 36,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
        "vocab_size": 128256,
    }
    _INTERVAL = 4  # Of the layers without RoPE. llama.cpp reads no other from a file.
    name = "smollm3"

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        for field in self.BIAS_FIELDS:
            config.require(field, False)
        if "no_rope_layers" in config:  # Despite its name, 1 is a layer that has RoPE.
            config.require("no_rope_layers", [not last for last in self._at(self._INTERVAL)])
        else:
            config.require("no_rope_layer_interval", self._INTERVAL)
