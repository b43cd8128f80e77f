"""Gemma 3: sliding and full layers with a RoPE each, and a norm on both sides of each part."""

import math
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from kvkeep._jobs.convert.architecture import Architecture, Metadata
from kvkeep._jobs.convert.attention import Attention
from kvkeep._jobs.convert.feed_forward import dense
from kvkeep._jobs.convert.rope import Rope
from kvkeep._jobs.convert.settings import Settings
from kvkeep._jobs.convert.tensors import Module, TensorSpec

_LAYERS_OF_27B = 62


class Gemma3(Architecture):
    MODEL_CLASSES = ("Gemma3ForCausalLM",)
    DEFAULTS: ClassVar[Mapping[str, object]] = {
        "head_dim": 256,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "max_position_embeddings": 131072,
        "num_attention_heads": 8,
        "num_hidden_layers": 26,
        "num_key_value_heads": 4,
        "query_pre_attn_scalar": 256,
        "rms_norm_eps": 1e-6,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
        "vocab_size": 262208,
    }
    ACTIVATION = ("hidden_activation", "gelu_pytorch_tanh")
    name = "gemma3"

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        config.require("attention_bias", False)
        config.require("attn_logit_softcapping", None)
        config.require("use_bidirectional_attention", False)
        self._inner = config.positive("intermediate_size", int)
        self._attention = attention = Attention.read(config)
        interval = config.positive("sliding_window_pattern", int, 6)
        self._own = self._window_metadata("sliding_window_pattern", interval)
        if self._own["attention.sliding_window_pattern"] == 1:  # No layer slides.
            self._own = {}
        if "final_logit_softcapping" in config:
            self._own["final_logit_softcapping"] = config.positive("final_logit_softcapping", float)

        ropes = config.section("rope_parameters")
        full = ropes.section("full_attention").fields | config.section("rope_scaling").fields
        self.rope = self._read_rope(full, config.positive("rope_theta", float, 1e6), "linear")
        theta = config.positive("rope_local_base_freq", float, 1e4)
        sliding = self._read_rope(ropes.section("sliding_attention").fields, theta)
        self._own["rope.freq_base_swa"] = sliding.theta

        # llama.cpp infers the scale of attention from the shape. The queries' norm makes up for it.
        is_27b = self.layers == _LAYERS_OF_27B
        inferred = self.hidden // attention.heads if is_27b else attention.head_dim
        self._query_scale = math.sqrt(inferred / config.positive("query_pre_attn_scalar", float))

    def _read_rope(self, fields: dict[str, object], theta: float, *scalings: str) -> Rope:
        """That of one type of layer."""
        own = {"rope_scaling": None, "rope_parameters": fields, "rope_theta": theta}
        config = Settings(self.config.origin, self.config.fields | own)
        rope = Rope.read(config, self._attention.head_dim)
        if rope.scaling and rope.scaling.value not in scalings:
            raise self.config.unsupported(self.config.spelling("rope_scaling", "rope_parameters"))
        return rope

    def tensors(self, stored: Container[str]) -> Iterator[TensorSpec]:
        for spec in super().tensors(stored):
            if spec.gguf_name.endswith("_norm.weight"):
                scale = self._query_scale if "attn_q_norm" in spec.gguf_name else 1
                spec = replace(spec, change=partial(_from_offsets, scale))
            yield spec

    def _feed_forward_length(self) -> int:
        return self._inner

    def _metadata(self) -> Metadata:
        return self._attention.metadata() | self._own

    def _layer(self, layer: Module, index: int) -> Iterator[TensorSpec]:
        attention = layer.child("self_attn")
        yield layer.norm("input_layernorm", "attn_norm", self.hidden)
        yield from self._attention.inputs(attention)
        yield from self._attention.head_norms(attention)
        yield from self._attention.output(attention)
        yield layer.norm("post_attention_layernorm", "post_attention_norm", self.hidden)
        yield layer.norm("pre_feedforward_layernorm", "ffn_norm", self.hidden)
        yield from dense(layer.child("mlp"), self.hidden, self._inner)
        yield layer.norm("post_feedforward_layernorm", "post_ffw_norm", self.hidden)


def _from_offsets(scale: float, offsets: NDArray[np.float32]) -> NDArray[np.float32]:
    """The checkpoint's norms are offsets from 1."""
    return (offsets + np.float32(1)) * np.float32(scale)
