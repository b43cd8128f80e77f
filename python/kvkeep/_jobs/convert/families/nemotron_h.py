"""Nemotron-H: each layer is one of Mamba-2, attention without positions, a network or experts."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

from kvkeep._jobs.convert.architecture import Architecture, Metadata
from kvkeep._jobs.convert.attention import Attention
from kvkeep._jobs.convert.feed_forward import SHARED, UNGATED, Experts, dense
from kvkeep._jobs.convert.settings import Settings
from kvkeep._jobs.convert.state_space import Fields, Mamba2Mixer
from kvkeep._jobs.convert.tensors import Module, TensorSpec

_MAMBA, _ATTENTION, _DENSE, _EXPERTS = "M*-E"  # As in `hybrid_override_pattern`.
_LAYER_TYPES = {
    "linear_attention": _MAMBA,
    "mamba": _MAMBA,
    "full_attention": _ATTENTION,
    "attention": _ATTENTION,
    "mlp": _DENSE,
    "moe": _EXPERTS,
}


class NemotronH(Architecture):
    MODEL_CLASSES = ("NemotronHForCausalLM",)
    DEFAULTS: ClassVar[Mapping[str, object]] = {
        "attention_head_dim": 128,
        "conv_kernel": 4,
        "hidden_size": 4096,
        "intermediate_size": 21504,
        "layer_norm_epsilon": 1e-5,
        "mamba_head_dim": 64,
        "mamba_num_heads": 128,
        "max_position_embeddings": 4096,
        "moe_intermediate_size": 7688,
        "moe_shared_expert_intermediate_size": 7688,
        "n_group": 1,
        "n_groups": 8,
        "n_routed_experts": 8,
        "norm_topk_prob": True,
        "num_attention_heads": 32,
        "num_experts_per_tok": 2,
        "num_key_value_heads": 8,
        "routed_scaling_factor": 1.0,
        "ssm_state_size": 128,
        "topk_group": 1,
        "use_conv_bias": True,
        "vocab_size": 131072,
    }
    EPSILON_FIELD = "layer_norm_epsilon"
    EMBEDDING_NAMES = (
        "backbone.embeddings.weight",
        "backbone.embedding.weight",
        "model.embeddings.weight",
    )
    LAST_NORM = ("norm_f", "output_norm")
    UNUSED_PREFIXES = ("mtp.",)  # Multi-token prediction.
    name = "nemotron_h"

    def __init__(self, config: Settings) -> None:
        field = config.spelling("layer_types", "layers_block_type", "hybrid_override_pattern")
        self._pattern = _read_pattern(config, field)
        super().__init__(config)
        mixers = (kind for kind in self._pattern if kind in (_MAMBA, _ATTENTION))
        self._require_hybrid(field, (kind == _ATTENTION for kind in mixers))
        config.require("mamba_hidden_act", "silu")
        config.require("mlp_hidden_act", "relu2")
        config.require("sliding_window", None)
        config.require("attention_bias", False)
        config.require("mamba_proj_bias", False)
        head_dim_field = config.spelling("head_dim", "attention_head_dim")
        self._attention = Attention.read(config, head_dim_field=head_dim_field)
        fields = Fields(
            state="ssm_state_size",
            conv_kernel=config.spelling("mamba_d_conv", "conv_kernel"),
            conv_bias=config.spelling("mamba_conv_bias", "use_conv_bias"),
            projection_bias="use_bias",
            groups=config.spelling("mamba_n_groups", "n_groups"),
        )
        inner = config.positive("mamba_num_heads", int) * config.positive("mamba_head_dim", int)
        self._mixer = Mamba2Mixer.read(config, fields, inner, "mamba_num_heads", "mamba_head_dim")
        self._mlp_bias = config.get("mlp_bias", bool, False)
        self._sparse = _SparseLayer(config) if _EXPERTS in self._pattern else None
        if self._sparse:
            self.name, self._inner = "nemotron_h_moe", self._sparse.experts.inner
        else:
            self._inner = config.positive("intermediate_size", int)

    def _count_layers(self) -> int:
        return len(self._pattern)  # transformers passes over `num_hidden_layers`.

    def _feed_forward_length(self) -> list[int]:
        """llama.cpp takes a layer with neither this nor KV heads for Mamba-2."""
        return [self._inner * (kind in (_DENSE, _EXPERTS)) for kind in self._pattern]

    def _metadata(self) -> Metadata:
        attention = self._attention.metadata([kind == _ATTENTION for kind in self._pattern])
        return attention | self._mixer.metadata() | (self._sparse.metadata if self._sparse else {})

    def _layer(self, layer: Module, index: int) -> Iterator[TensorSpec]:
        yield layer.norm("norm", "attn_norm", self.hidden)
        mixer = layer.child("mixer")
        if self._pattern[index] == _MAMBA:
            yield from self._mixer.tensors(mixer)
        elif self._pattern[index] == _ATTENTION:
            yield from self._attention.inputs(mixer)
            yield from self._attention.output(mixer)
        elif self._sparse:
            yield from self._sparse.tensors(mixer, self.hidden)
        else:
            yield from dense(mixer, self.hidden, self._inner, UNGATED, bias=self._mlp_bias)


class _SparseLayer:
    """Routed experts, which may work in a narrower latent space, and a shared one."""

    def __init__(self, config: Settings) -> None:
        config.require("mlp_bias", False)
        count_field = config.spelling("num_local_experts", "n_routed_experts")
        self.experts = Experts.read(config, count_field, "moe_intermediate_size")
        self._shared_inner = config.positive("moe_shared_expert_intermediate_size", int)
        self.metadata = self.experts.metadata() | {
            "expert_shared_count": 1,
            "expert_shared_feed_forward_length": self._shared_inner,
            "expert_weights_norm": config.get("norm_topk_prob", bool),
            "expert_weights_scale": config.positive("routed_scaling_factor", float),
        }
        self._latent = None
        if "moe_latent_size" in config:
            self.metadata["moe_latent_size"] = self._latent = config.positive(
                "moe_latent_size", int
            )
        groups, chosen = config.positive("n_group", int), config.positive("topk_group", int)
        if chosen < groups:
            size, left_over = divmod(self.experts.count, groups)
            if left_over or size < 2:
                raise config.unsupported("n_group", "groups must be equal, of two experts or more")
            self.metadata |= {"expert_group_count": groups, "expert_group_used_count": chosen}

    def tensors(self, module: Module, hidden: int) -> Iterator[TensorSpec]:
        experts, latent = self.experts, self._latent
        yield experts.router(module, "gate.weight", hidden)
        yield module.f32("gate.e_score_correction_bias", "exp_probs_b.bias", (experts.count,))
        if latent:
            yield from module.linear("fc1_latent_proj", "ffn_latent_down", (latent, hidden))
            yield from module.linear("fc2_latent_proj", "ffn_latent_up", (hidden, latent))
        yield from experts.tensors(module, latent or hidden, UNGATED)
        shared = module.child("shared_experts")
        yield from dense(shared, hidden, self._shared_inner, UNGATED, suffix=SHARED)


def _read_pattern(config: Settings, field: str) -> str:
    """A letter for each layer."""
    if field == "hybrid_override_pattern":
        pattern = config.get(field, str)
    else:
        pattern = "".join(_LAYER_TYPES.get(str(kind), "?") for kind in config.get(field, list))
    if not pattern or not set(pattern) <= set(_LAYER_TYPES.values()):
        raise config.unsupported(field)
    if _DENSE in pattern and _EXPERTS in pattern:
        raise config.unsupported(field, "llama.cpp takes dense networks or experts, not both")
    return pattern
