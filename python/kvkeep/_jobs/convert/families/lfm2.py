"""LFM2: a gated short convolution or attention, then a dense network or experts."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

from kvkeep._jobs.convert.architecture import Architecture, Metadata
from kvkeep._jobs.convert.attention import Attention
from kvkeep._jobs.convert.feed_forward import Experts, dense
from kvkeep._jobs.convert.rope import Rope
from kvkeep._jobs.convert.settings import Settings
from kvkeep._jobs.convert.state_space import conv_kernel
from kvkeep._jobs.convert.tensors import Module, TensorSpec

_NETWORK = {"gate": "w1", "up": "w3", "down": "w2"}
_SIGMOID_GATING = 2  # llama_expert_gating_func_type.


class Lfm2(Architecture):
    MODEL_CLASSES: ClassVar[tuple[str, ...]] = ("Lfm2ForCausalLM", "LFM2ForCausalLM")
    DEFAULTS: ClassVar[Mapping[str, object]] = {
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
        "conv_L_cache": 3,
        "hidden_size": 2560,
        "intermediate_size": 12288,
        "max_position_embeddings": 128000,
        "norm_eps": 1e-5,
        "num_attention_heads": 32,
        "num_hidden_layers": 32,
        "num_key_value_heads": 8,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "vocab_size": 65536,
    }
    EPSILON_FIELD = "norm_eps"
    LAST_NORM = ("embedding_norm", "token_embd_norm")  # Whatever they say, it follows the layers.
    name = "lfm2"

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        config.require("conv_bias", False)
        self.tied = config.get("tie_embedding", bool, self.tied)
        if "layer_types" in config:
            self._attends = self._attention_layers("layer_types", "conv")
        else:
            listed = config.get("full_attn_idxs", list, list(range(self.layers)))
            self._attends = [index in listed for index in range(self.layers)]
        self._require_hybrid(config.spelling("layer_types", "full_attn_idxs"), self._attends)
        self._attention = Attention.read(config, own_head_dim=False)
        self.rope = Rope.read(config, self._attention.head_dim)
        self._conv_width = conv_kernel(config, "conv_L_cache")
        self._inner = self._read_inner()

    def _read_inner(self) -> int:
        config = self.config
        inner = config.positive(config.spelling("block_ff_dim", "intermediate_size"), int)
        if config.get("block_auto_adjust_ff_dim", bool, False):
            inner = 2 * inner // 3
            if "block_ffn_dim_multiplier" in config:
                multiple = config.positive("block_multiple_of", int)
                inner = int(inner * config.positive("block_ffn_dim_multiplier", float))
                inner += -inner % multiple
        return inner

    def _feed_forward_length(self) -> int:
        return self._inner

    def _metadata(self) -> Metadata:
        return self._attention.metadata(self._attends) | {"shortconv.l_cache": self._conv_width}

    def _layer(self, layer: Module, index: int) -> Iterator[TensorSpec]:
        hidden = self.hidden
        yield layer.norm("operator_norm", "attn_norm", hidden)
        if self._attends[index]:
            attention = layer.child("self_attn")
            yield from self._attention.inputs(attention)
            yield from self._attention.head_norms(attention, "layernorm")
            yield from self._attention.output(attention, "out_proj")
        else:
            conv = layer.child("conv", "shortconv.")
            yield from conv.linear("in_proj", "in_proj", (3 * hidden, hidden))
            yield conv.convolution("conv", "conv", hidden, self._conv_width)
            yield from conv.linear("out_proj", "out_proj", (hidden, hidden))
        yield layer.norm("ffn_norm", "ffn_norm", hidden)
        yield from self._network(layer.child("feed_forward"), index)

    def _network(self, network: Module, index: int) -> Iterator[TensorSpec]:
        return dense(network, self.hidden, self._inner, _NETWORK)


class Lfm2Moe(Lfm2):
    MODEL_CLASSES = ("Lfm2MoeForCausalLM",)
    DEFAULTS: ClassVar[Mapping[str, object]] = {
        **Lfm2.DEFAULTS,
        "hidden_size": 2048,
        "intermediate_size": 7168,
        "moe_intermediate_size": 1792,
        "num_dense_layers": 2,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "routed_scaling_factor": 1.0,
        "use_expert_bias": True,
    }
    name = "lfm2moe"

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        config.require("norm_topk_prob", True)
        self._experts = Experts.read(config, "num_experts", "moe_intermediate_size")
        self._dense_layers = config.get("num_dense_layers", int)
        if not 0 <= self._dense_layers <= self.layers:
            raise config.unsupported("num_dense_layers", f"there are {self.layers} layers")
        self._expert_bias = config.get("use_expert_bias", bool)
        self._expert_scale = config.positive("routed_scaling_factor", float)

    def _read_inner(self) -> int:
        return self.config.positive("intermediate_size", int)

    def _metadata(self) -> Metadata:
        return {
            **super()._metadata(),
            **self._experts.metadata(),
            "leading_dense_block_count": self._dense_layers,
            "expert_gating_func": _SIGMOID_GATING,
        }

    def _network(self, network: Module, index: int) -> Iterator[TensorSpec]:
        if index < self._dense_layers:
            yield from super()._network(network, index)
            return
        experts = self._experts
        yield experts.router(network, "gate.weight", self.hidden)
        bias = [network.part("expert_bias", (experts.count,))] if self._expert_bias else []
        yield network.joined("exp_probs_b.bias", (experts.count,), *bias)
        # llama.cpp reads no scale for this family's experts, so their weights carry it.
        yield from experts.tensors(network, self.hidden, _NETWORK, scale=self._expert_scale)
