"""Granite 3, which is Llama with four multipliers, and Granite 4: Mamba-2 or attention, then a
shared network. Each comes with or without experts."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

from kvkeep._jobs.convert.architecture import Architecture, Metadata
from kvkeep._jobs.convert.attention import Attention
from kvkeep._jobs.convert.families.llama import Llama
from kvkeep._jobs.convert.feed_forward import SHARED, Experts, split_gate_and_up
from kvkeep._jobs.convert.rope import Rope
from kvkeep._jobs.convert.settings import Settings
from kvkeep._jobs.convert.state_space import MAMBA_FIELDS, Mamba2Mixer, doubled_hidden
from kvkeep._jobs.convert.tensors import Module, TensorSpec

# config.json's field, and GGUF's key.
_MULTIPLIERS = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "logits_scaling": "logit_scale",
    "residual_multiplier": "residual_scale",
}


def _read_multipliers(config: Settings) -> Metadata:
    return {key: config.positive(name, float) for name, key in _MULTIPLIERS.items()}


def _expert_tensors(experts: Experts, layer: Module, hidden: int) -> Iterator[TensorSpec]:
    network = layer.child("block_sparse_moe")
    router = network.spelling("router.layer.weight", "router.weight")
    inputs = network.spelling("input_linear.weight", "experts.gate_up_proj")
    outputs = network.spelling("output_linear.weight", "experts.down_proj")
    yield experts.router(network, router, hidden)
    yield from experts.stacked(network, hidden, inputs, outputs)


class Granite(Llama):
    MODEL_CLASSES: ClassVar[tuple[str, ...]] = ("GraniteForCausalLM",)
    DEFAULTS: ClassVar[Mapping[str, object]] = {
        **Llama.DEFAULTS,
        **dict.fromkeys(_MULTIPLIERS, 1.0),
    }
    name = "granite"

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self._scales = _read_multipliers(config)

    def _metadata(self) -> Metadata:
        return super()._metadata() | self._scales


class GraniteMoe(Granite):
    MODEL_CLASSES = ("GraniteMoeForCausalLM",)
    DEFAULTS: ClassVar[Mapping[str, object]] = {
        **Granite.DEFAULTS,
        "num_experts_per_tok": 2,
        "num_local_experts": 8,
    }
    name = "granitemoe"

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self._experts = Experts.read(config, "num_local_experts", "intermediate_size")

    def _metadata(self) -> Metadata:
        return super()._metadata() | self._experts.metadata()

    def _network(self, layer: Module) -> Iterator[TensorSpec]:
        return _expert_tensors(self._experts, layer, self.hidden)


class Granite4(Architecture):
    MODEL_CLASSES = ("GraniteMoeHybridForCausalLM",)
    DEFAULTS: ClassVar[Mapping[str, object]] = {
        **dict.fromkeys(_MULTIPLIERS, 1.0),
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "mamba_conv_bias": True,
        "mamba_d_conv": 4,
        "mamba_d_head": "auto",
        "mamba_d_state": 256,
        "mamba_expand": 2,
        "mamba_n_groups": 1,
        "mamba_n_heads": 128,
        "max_position_embeddings": 2048,
        "num_attention_heads": 32,
        "num_experts_per_tok": 2,
        "num_hidden_layers": 32,
        "num_local_experts": 8,
        "rms_norm_eps": 1e-6,
        "shared_intermediate_size": 1024,
        "vocab_size": 32000,
    }
    name = "granitehybrid"

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        field = config.spelling("layers_block_type", "layer_types")
        self._attends = [False] * self.layers
        if field in config:
            self._attends = self._attention_layers(field, "linear_attention", "mamba")
        self._attention = Attention.read(config)
        self._attention_bias = config.get("attention_bias", bool, False)
        if config.get("position_embedding_type", str, "nope") == "rope":
            self.rope = Rope.read(config, self._attention.head_dim)
        else:
            config.require("position_embedding_type", "nope")
        self._scales = _read_multipliers(config)
        self._shared_inner = config.positive("shared_intermediate_size", int)
        self._experts, self._mixer = None, None
        if config.get("num_local_experts", int, 0):
            self._experts = Experts.read(config, "num_local_experts", "intermediate_size")
        if all(self._attends):  # Some are published so, and they are served as dense models.
            self.name = "granitemoe" if self._experts else "granite"
        else:
            self._require_hybrid(field, self._attends)
            inner = doubled_hidden(config, "mamba_expand")
            self._mixer = Mamba2Mixer.read(
                config, MAMBA_FIELDS, inner, "mamba_n_heads", "mamba_d_head"
            )

    def _feed_forward_length(self) -> int:
        return self._experts.inner if self._experts else self._shared_inner

    def _metadata(self) -> Metadata:
        metadata = self._attention.metadata(self._attends) | self._scales
        metadata["rope.scaling.finetuned"] = self.rope is not None  # Granite's switch for RoPE.
        if self._mixer:
            metadata |= self._mixer.metadata()
        if self._experts:
            metadata |= self._experts.metadata()
            metadata["expert_shared_feed_forward_length"] = self._shared_inner
        return metadata

    def _layer(self, layer: Module, index: int) -> Iterator[TensorSpec]:
        hidden, inner = self.hidden, self._shared_inner
        yield layer.norm("input_layernorm", "attn_norm", hidden)
        if self._mixer and not self._attends[index]:
            yield from self._mixer.tensors(layer.child("mamba"))
        else:
            attention, bias = layer.child("self_attn"), self._attention_bias
            yield from self._attention.inputs(attention, bias=bias, interleave=bool(self.rope))
            yield from self._attention.output(attention, bias=bias)
        yield layer.norm("post_attention_layernorm", "ffn_norm", hidden)
        shared, suffix = layer.child("shared_mlp"), SHARED if self._experts else ""
        yield from split_gate_and_up(shared, "input_linear.weight", (inner, hidden), suffix)
        yield from shared.linear("output_linear", f"ffn_down{suffix}", (hidden, inner))
        if self._experts:
            yield from _expert_tensors(self._experts, layer, hidden)
