"""Falcon-H1: Mamba-2 and attention side by side in every layer, then a dense network.

llama.cpp's graph has none of the family's multipliers, so they go into the weights.
"""

from collections.abc import Iterator, Mapping
from typing import ClassVar

from kvkeep._jobs.convert.architecture import Architecture, Metadata
from kvkeep._jobs.convert.attention import Attention
from kvkeep._jobs.convert.feed_forward import dense
from kvkeep._jobs.convert.rope import Rope
from kvkeep._jobs.convert.settings import Settings
from kvkeep._jobs.convert.state_space import MAMBA_FIELDS, Mamba2Mixer
from kvkeep._jobs.convert.tensors import Module, TensorSpec


class FalconH1(Architecture):
    MODEL_CLASSES = ("FalconH1ForCausalLM",)
    DEFAULTS: ClassVar[Mapping[str, object]] = {
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "mamba_conv_bias": True,
        "mamba_d_conv": 4,
        "mamba_d_head": "auto",
        "mamba_d_ssm": 1024,
        "mamba_d_state": 256,
        "mamba_expand": 2,
        "mamba_n_groups": 1,
        "mamba_n_heads": 128,
        "mamba_norm_before_gate": True,
        "max_position_embeddings": 8192,
        "num_attention_heads": 32,
        "num_hidden_layers": 32,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "vocab_size": 128000,
    }
    LAST_NORM = ("final_layernorm", "output_norm")
    name = "falcon-h1"

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        config.require("attention_bias", False)
        config.require("projectors_bias", False)
        self._attention = Attention.read(config)
        self.rope = Rope.read(config, self._attention.head_dim)
        if "mamba_d_ssm" in config:
            inner = config.positive("mamba_d_ssm", int)
        else:
            inner = config.positive("mamba_expand", int) * self.hidden
        self._mixer = Mamba2Mixer.read(config, MAMBA_FIELDS, inner, "mamba_n_heads", "mamba_d_head")
        self._mixer_norm = config.get("mamba_rms_norm", bool, False)
        if self._mixer_norm:
            config.require("mamba_norm_before_gate", False)
        self._inner = config.positive("intermediate_size", int)
        self._mlp_bias = config.get("mlp_bias", bool, False)

        self.embedding_scale = self._multiplier("embedding")
        self.logit_scale = self._multiplier("lm_head")
        query = self._multiplier("attention_in")
        self._qkv_scales = (query, query * self._multiplier("key"), query)
        self._attention_scale = self._multiplier("attention_out")
        self._section_scales = [self._multiplier("ssm_in") * x for x in self._multipliers("ssm", 5)]
        self._mixer_scale = self._multiplier("ssm_out")
        self._mlp_scales = dict(zip(("gate", "down"), self._multipliers("mlp", 2), strict=True))

    def _multiplier(self, stem: str) -> float:
        return self.config.positive(f"{stem}_multiplier", float, 1.0)

    def _multipliers(self, stem: str, count: int) -> list[float]:
        field = f"{stem}_multipliers"
        values = self.config.get(field, list, [1.0] * count)
        if len(values) != count:
            raise self.config.unsupported(field, f"it must have {count} numbers")
        return [Settings(self.config.origin, {field: x}).positive(field, float) for x in values]

    def _feed_forward_length(self) -> int:
        return self._inner

    def _metadata(self) -> Metadata:
        return self._attention.metadata() | self._mixer.metadata()

    def _layer(self, layer: Module, index: int) -> Iterator[TensorSpec]:
        yield layer.norm("input_layernorm", "attn_norm", self.hidden)
        yield from self._attention.inputs(layer.child("self_attn"), scales=self._qkv_scales)
        yield from self._attention.output(layer.child("self_attn"), scale=self._attention_scale)
        yield from self._mixer.tensors(
            layer.child("mamba"),
            norm=self._mixer_norm,
            input_scales=self._section_scales,
            output_scale=self._mixer_scale,
        )
        # llama.cpp looks for this one without ".weight".
        yield layer.tensor("pre_ff_layernorm.weight", "ffn_norm", (self.hidden,))
        network, bias = layer.child("feed_forward"), self._mlp_bias
        yield from dense(network, self.hidden, self._inner, bias=bias, scales=self._mlp_scales)
