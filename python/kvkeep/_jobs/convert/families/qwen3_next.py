"""Qwen3-Next: a gated delta net or gated attention, then experts with a shared one."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import ClassVar

from kvkeep._jobs.convert.architecture import Architecture, Metadata
from kvkeep._jobs.convert.attention import Attention
from kvkeep._jobs.convert.feed_forward import SHARED, Experts, dense
from kvkeep._jobs.convert.rope import Rope
from kvkeep._jobs.convert.settings import Settings
from kvkeep._jobs.convert.state_space import conv_kernel, decay_rates
from kvkeep._jobs.convert.tensors import Module, TensorSpec


class Qwen3Next(Architecture):
    MODEL_CLASSES = ("Qwen3NextForCausalLM",)
    DEFAULTS: ClassVar[Mapping[str, object]] = {
        "full_attention_interval": 4,
        "head_dim": 256,
        "hidden_size": 2048,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_value_head_dim": 128,
        "max_position_embeddings": 32768,
        "moe_intermediate_size": 512,
        "num_attention_heads": 16,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "num_hidden_layers": 48,
        "num_key_value_heads": 2,
        "partial_rotary_factor": 0.25,
        "rms_norm_eps": 1e-6,
        "shared_expert_intermediate_size": 512,
        "vocab_size": 151936,
    }
    UNUSED_PREFIXES = ("mtp.",)  # Multi-token prediction.
    name = "qwen3next"

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        config.require("attention_bias", False)
        config.require("decoder_sparse_step", 1)
        config.require("mlp_only_layers", [])
        config.require("norm_topk_prob", True)
        self._interval = self._read_interval()
        self._require_hybrid(
            config.spelling("layer_types", "full_attention_interval"), self._at(self._interval)
        )
        self._attention = Attention.read(config)
        self.rope = Rope.read(config, self._attention.head_dim, may_be_partial=True)
        self._delta_net = _DeltaNet(config)
        self._experts = Experts.read(config, "num_experts", "moe_intermediate_size")
        self._shared_inner = config.positive("shared_expert_intermediate_size", int)

    def _read_interval(self) -> int:
        if "layer_types" not in self.config:
            return self.config.positive("full_attention_interval", int)
        return self._full_attention_interval("linear_attention", "mamba")

    def tensors(self, stored: Container[str]) -> Iterator[TensorSpec]:
        """The checkpoint's norms are offsets from 1, but for the delta net's."""
        for spec in super().tensors(stored):
            name = spec.gguf_name
            is_offset = name.endswith("_norm.weight") and not name.endswith("ssm_norm.weight")
            yield replace(spec, change=lambda offsets: offsets + 1) if is_offset else spec

    def _feed_forward_length(self) -> int:
        return self._shared_inner

    def _metadata(self) -> Metadata:
        return {
            **self._attention.metadata(),
            **self._delta_net.metadata(),
            **self._experts.metadata(),
            "expert_shared_feed_forward_length": self._shared_inner,
            "full_attention_interval": self._interval,
        }

    def _layer(self, layer: Module, index: int) -> Iterator[TensorSpec]:
        hidden = self.hidden
        yield layer.norm("input_layernorm", "attn_norm", hidden)
        if (index + 1) % self._interval:
            yield from self._delta_net.tensors(layer.child("linear_attn"), hidden)
        else:
            attention = layer.child("self_attn")
            yield from self._attention.inputs(attention, gated=True)
            yield from self._attention.head_norms(attention)
            yield from self._attention.output(attention)
        yield layer.norm("post_attention_layernorm", "post_attention_norm", hidden)
        network = layer.child("mlp")
        yield self._experts.router(network, "gate.weight", hidden)
        yield from self._experts.tensors(network, hidden)
        gate = "ffn_gate_inp_shexp.weight"
        yield network.f32("shared_expert_gate.weight", gate, (1, hidden), (hidden,))
        yield from dense(network.child("shared_expert"), hidden, self._shared_inner, suffix=SHARED)


class _DeltaNet:
    def __init__(self, config: Settings) -> None:
        self._conv_width = conv_kernel(config, "linear_conv_kernel_dim")
        self._head_dim = config.positive("linear_key_head_dim", int)
        self._key_heads = config.positive("linear_num_key_heads", int)
        self._value_heads = config.positive("linear_num_value_heads", int)
        if config.positive("linear_value_head_dim", int) != self._head_dim:
            raise config.unsupported("linear_value_head_dim", "it must equal `linear_key_head_dim`")
        if self._value_heads % self._key_heads:
            raise config.unsupported("linear_num_key_heads", "it must divide the value heads")

    def metadata(self) -> Metadata:
        """llama.cpp reuses Mamba-2's keys."""
        return {
            "ssm.conv_kernel": self._conv_width,
            "ssm.inner_size": self._value_heads * self._head_dim,
            "ssm.state_size": self._head_dim,
            "ssm.time_step_rank": self._value_heads,
            "ssm.group_count": self._key_heads,
        }

    def tensors(self, module: Module, hidden: int) -> Iterator[TensorSpec]:
        heads, dim = self._value_heads, self._head_dim
        channels, inner = (2 * self._key_heads + heads) * dim, heads * dim
        # For each key head in turn, the checkpoint has its query, its key, its values and their
        # gates. The graph wants all the queries, then keys, then values; and the gates apart.
        shape, values = (channels + inner, hidden), inner // self._key_heads
        sections = pairwise(accumulate((0, dim, dim, values, values)))
        starts = range(0, shape[0], 2 * (dim + values))
        query, key, value, gate = (
            [
                module.part("in_proj_qkvz.weight", shape, range(at + begin, at + end))
                for at in starts
            ]
            for begin, end in sections
        )
        yield module.joined("attn_qkv.weight", (channels, hidden), *query, *key, *value)
        yield module.joined("attn_gate.weight", (inner, hidden), *gate)
        yield from module.linear("in_proj_ba", "ssm_ba", (2 * heads, hidden))
        yield module.convolution("conv1d", "ssm_conv1d", channels, self._conv_width)
        yield module.f32("dt_bias", "ssm_dt.bias", (heads,))
        yield module.f32("A_log", "ssm_a", (heads,), change=decay_rates)
        yield module.norm("norm", "ssm_norm", dim)
        yield from module.linear("out_proj", "ssm_out", (hidden, inner))
