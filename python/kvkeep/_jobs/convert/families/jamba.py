"""Jamba: Mamba or attention without positions, then a dense network or experts."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

from kvkeep._jobs.convert.architecture import Architecture, Metadata
from kvkeep._jobs.convert.attention import Attention
from kvkeep._jobs.convert.feed_forward import Experts, dense
from kvkeep._jobs.convert.settings import Settings
from kvkeep._jobs.convert.state_space import MAMBA_FIELDS, MambaMixer, doubled_hidden
from kvkeep._jobs.convert.tensors import Module, TensorSpec


class Jamba(Architecture):
    MODEL_CLASSES = ("JambaForCausalLM",)
    DEFAULTS: ClassVar[Mapping[str, object]] = {
        "attn_layer_offset": 4,
        "attn_layer_period": 8,
        "expert_layer_offset": 1,
        "expert_layer_period": 2,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "mamba_conv_bias": True,
        "mamba_d_conv": 4,
        "mamba_d_state": 16,
        "mamba_dt_rank": "auto",
        "mamba_expand": 2,
        "max_position_embeddings": 262144,
        "num_attention_heads": 32,
        "num_experts": 16,
        "num_experts_per_tok": 2,
        "num_hidden_layers": 32,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-6,
        "vocab_size": 65536,
    }
    LAST_NORM = ("final_layernorm", "output_norm")
    name = "jamba"

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        config.require("sliding_window", None)
        self._attends = self._periodic("attn_layer")
        self._require_hybrid("attn_layer_period", self._attends)
        self._attention = Attention.read(config, own_head_dim=False)
        inner = doubled_hidden(config, "mamba_expand")
        self._mixer = MambaMixer.read(config, MAMBA_FIELDS, inner, "mamba_dt_rank")
        self._inner = config.positive("intermediate_size", int)
        self._sparse, self._experts = self._periodic("expert_layer"), None
        count_field = config.spelling("num_local_experts", "num_experts")
        if config.get(count_field, int) > 1 and any(self._sparse):
            self._experts = Experts.read(config, count_field, "intermediate_size")

    def _periodic(self, stem: str) -> list[bool]:
        period = self.config.positive(f"{stem}_period", int)
        offset = self.config.get(f"{stem}_offset", int)
        if not 0 <= offset < period:
            raise self.config.unsupported(f"{stem}_offset", f"`{stem}_period` is {period}")
        return [index % period == offset for index in range(self.layers)]

    def _feed_forward_length(self) -> int:
        return self._inner

    def _metadata(self) -> Metadata:
        experts = self._experts.metadata() if self._experts else {}
        return self._attention.metadata(self._attends) | self._mixer.metadata() | experts

    def _layer(self, layer: Module, index: int) -> Iterator[TensorSpec]:
        yield layer.norm("input_layernorm", "attn_norm", self.hidden)
        if self._attends[index]:
            yield from self._attention.inputs(layer.child("self_attn"))
            yield from self._attention.output(layer.child("self_attn"))
        else:
            mamba = layer.child("mamba")
            yield from self._mixer.tensors(mamba)
            yield mamba.norm("dt_layernorm", "ssm_dt_norm", self._mixer.time_step_rank)
            yield mamba.norm("b_layernorm", "ssm_b_norm", self._mixer.state)
            yield mamba.norm("c_layernorm", "ssm_c_norm", self._mixer.state)
        yield layer.norm("pre_ff_layernorm", "ffn_norm", self.hidden)
        network = layer.child("feed_forward")
        if self._experts and self._sparse[index]:
            yield self._experts.router(network, "router.weight", self.hidden)
            yield from self._experts.tensors(network, self.hidden)
        else:
            yield from dense(network, self.hidden, self._inner)
